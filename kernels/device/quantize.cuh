// A matrix as FP8, by rows and by columns, since Hopper's FP8 matmuls want each factor along its
// depth. A thread turns 16 rows of 8 elements in its registers. A warp takes 64 x 64 of them, so
// that each of its stores fills whole sectors.
#pragma once

#include "loops.cuh"

namespace stepgraph::device {

/// These round to the nearest finite value, and pass NaN on.
struct E4M3 {
  __device__ static unsigned pair(float low, float high) {
    unsigned short bits;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    return bits;
  }
};
struct E5M2 {
  __device__ static unsigned pair(float low, float high) {
    unsigned short bits;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    return bits;
  }
};

template <typename Format, int count, typename Value>
__device__ void store_narrow(unsigned char* first, Value value) {
  Pack<unsigned char, count> pack;
#pragma unroll
  for (int i = 0; i < count; i += 4) {
    pack.words[i / 4] =
        Format::pair(value(i), value(i + 1)) | Format::pair(value(i + 2), value(i + 3)) << 16;
  }
  *reinterpret_cast<Pack<unsigned char, count>*>(first) = pack;
}

/// A block of 128 threads takes 128 x 128 elements. `rows` and `columns` are multiples of 16.
template <typename T, typename Format, long long rows, long long columns, long long leading,
          bool by_rows, bool by_columns>
__device__ void quantize(void* const* operands, float limit, float least_scale) {
  constexpr unsigned across = (columns + 127) / 128;
  const unsigned warp = threadIdx.x / 32;
  const unsigned lane = threadIdx.x % 32;
  const long long top = blockIdx.x / across * 128LL + warp / 2 * 64 + lane / 8 * 16;
  const long long left = blockIdx.x % across * 128LL + warp % 2 * 64 + lane % 8 * 8;
  await_earlier_kernels();
  if (top >= rows || left >= columns) return;

  const T* const matrix = static_cast<const T*>(operands[3]) + top * leading + left;
  Pack<T, 8> loaded[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) loaded[i] = load_vector<T, 8>(8, matrix + i * leading);
  // It is NaN or infinite if an element is, and then so is the whole product.
  const float scale = larger(*static_cast<const float*>(operands[4]) / limit, least_scale);
  if (top == 0 && left == 0) *static_cast<float*>(operands[2]) = scale;
  const float factor = 1 / scale;
  const auto scaled = [&](int i, int j) {
    return product(static_cast<float>(element(loaded[i], j)), factor);
  };
#pragma unroll
  for (int i = 0; by_rows && i < 16; ++i) {
    store_narrow<Format, 8>(static_cast<unsigned char*>(operands[0]) + (top + i) * columns + left,
                            [&](int j) { return scaled(i, j); });
  }
#pragma unroll
  for (int j = 0; by_columns && j < 8; ++j) {
    store_narrow<Format, 16>(static_cast<unsigned char*>(operands[1]) + (left + j) * rows + top,
                             [&](int i) { return scaled(i, j); });
  }
}

}  // namespace stepgraph::device
