// Hands rows from one loop of a chain to the next without a meeting of the cluster, which would
// wait for all earlier stores. Each reader has a barrier that counts the bytes as they come.
#pragma once

#include "chains.cuh"
#include "hopper.cuh"

namespace stepgraph::device {

__device__ inline Barrier link_barrier(int link) {
  constexpr int most_links = 24;
  __shared__ unsigned long long barriers[most_links];
  return {shared_address(barriers + link)};
}

/// One thread calls it before the cluster first meets.
__device__ inline void expect_rows(int link, unsigned bytes) {
  link_barrier(link).start(1);
  link_barrier(link).arrive_before(bytes);
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// As `hold`. The `count` elements are whole words of four bytes.
template <int link, int readers, typename T, int width, typename Wide>
__device__ void send(const Wide (&values)[width], int count, T* own) {
  constexpr int size = width * sizeof(T) / 4;
  alignas(16) unsigned words[size];
#pragma unroll
  for (int i = 0; i < size; ++i) {
    if constexpr (is_half<T>) {
      words[i] = pair_of(T(), values[2 * i], values[2 * i + 1]);
    } else {
      words[i] = __float_as_uint(values[i]);
    }
  }
#pragma unroll
  for (int reader = 0; reader < readers; ++reader) {
    const unsigned to = address_in(reader, shared_address(own));
    const unsigned barrier = address_in(reader, link_barrier(link).address);
    if constexpr (size == 4) {
      if (count == width) {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
            "[%5];" ::"r"(to),
            "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(barrier)
            : "memory");
        continue;
      }
    } else if constexpr (size == 2) {
      if (count == width) {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];" ::
                "r"(to),
            "r"(words[0]), "r"(words[1]), "r"(barrier)
            : "memory");
        continue;
      }
    }
#pragma unroll
    for (int i = 0; i < size; ++i) {
      if (4 * i >= count * int{sizeof(T)}) break;
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to +
                                                                                            4 * i),
          "r"(words[i]), "r"(barrier)
          : "memory");
    }
  }
}

}  // namespace stepgraph::device
