// Hopper's barriers in shared memory, its copy engine, and what goes round a warpgroup's matmul.
#pragma once

namespace stepgraph::device {

struct alignas(128) TensorMap {
  unsigned long long words[16];
};

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// The same place in any block of the cluster.
__device__ inline unsigned address_in(unsigned block, unsigned address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

/// It ends a phase when enough threads have arrived, and the bytes that they announced have come.
struct Barrier {
  unsigned address;

  __device__ void start(unsigned count) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count));
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive_for(unsigned threads) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(threads)
                 : "memory");
  }
  /// At the same barrier of any block in the cluster.
  __device__ void arrive_in(unsigned block) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, address))
                 : "memory");
  }
  __device__ void arrive_before(unsigned bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  /// A new barrier counts as having ended an odd phase.
  __device__ void await(unsigned parity) const {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; "
        "@!ended bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// Copies a box to the same place in each of the cluster's `blocks`, and tells `barrier` there.
template <int blocks>
__device__ void copy_box(unsigned to, const TensorMap& map, int inner, int outer, int matrix,
                         Barrier barrier) {
  if constexpr (blocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, "
        "{%2, %3, %4}], [%5];" ::"r"(to),
        "l"(&map), "r"(inner), "r"(outer), "r"(matrix), "r"(barrier.address)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
        "cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(inner), "r"(outer), "r"(matrix), "r"(barrier.address),
        "h"(static_cast<unsigned short>((1 << blocks) - 1))
        : "memory");
  }
}

/// The same within one block, for a tensor of four dimensions.
__device__ inline void copy_box(unsigned to, const TensorMap& map, const int (&first)[4],
                                Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, "
      "{%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(first[0]), "r"(first[1]), "r"(first[2]), "r"(first[3]), "r"(barrier.address)
      : "memory");
}

/// Both places and the size are multiples of 16 bytes.
__device__ inline void copy_bytes(unsigned to, const void* from, unsigned bytes, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address)
      : "memory");
}

/// Copies some channels of one tap for 128 windows, from that with the corner (x, y) on.
__device__ inline void copy_windows(unsigned to, const TensorMap& map, int channel, int x, int y,
                                    int image, unsigned short across, unsigned short down,
                                    Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], "
      "[%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(to),
      "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(image), "r"(barrier.address), "h"(across),
      "h"(down)
      : "memory");
}

/// From the shared memory of any block in the cluster.
__device__ inline float4 load_from(unsigned block, unsigned address) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address_in(block, address))
               : "memory");
  return value;
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

template <int blocks>
__device__ void meet_blocks() {
  if constexpr (blocks == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
}

__device__ inline void meet_warpgroup() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

/// Each thread of the warpgroup, which began with `had` registers, gets `wanted`.
template <int had, int wanted>
__device__ void set_registers() {
  if constexpr (wanted > had) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(wanted));
  if constexpr (wanted < had) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(wanted));
}

/// Describes to wgmma 32 bytes of each row of a factor, which lies in swizzled boxes of 8 KiB.
template <bool along_depth>
__device__ unsigned long long describe_factor(unsigned address, int part) {
  constexpr unsigned long long swizzled = 1ULL << 62, next_eight = (1024ULL >> 4) << 32;
  constexpr unsigned next_box = (8192 >> 4) << 16;
  return swizzled | next_eight |
         ((next_box | (address & 0x3ffff) >> 4) + part * (along_depth ? 2 : 128));
}

/// Within two units of the last place. The exact ones branch, and with its few warps an epilogue
/// then waits for each element in turn.
__device__ inline float quotient(float top, float bottom) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(top) : "f"(bottom));
  return top;
}
__device__ inline float root(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// A group of the warpgroup's wgmma instructions comes between these two.
__device__ inline void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the `latest` groups.
template <int latest>
__device__ void await_all_but() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(latest) : "memory");
}

/// Commits a group, and waits for all.
__device__ inline void await_products() {
  commit_products();
  await_all_but<0>();
}

/// Keeps the compiler from moving work on these registers past any of those.
__device__ inline void pin(float& sum) {
  asm volatile("" : "+f"(sum)::"memory");
}
__device__ inline void pin(unsigned& pair) {
  asm volatile("" : "+r"(pair)::"memory");
}
template <typename Inner, int count>
__device__ __forceinline__ void pin(Inner (&sums)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) pin(sums[i]);
}

/// Four 8 × 8 matrices as tensor cores hold them. Lane 8i + r gives the place of matrix i's row r.
__device__ inline void store_matrices(unsigned row, const unsigned (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace stepgraph::device
