// What all attention kernels do with scores. A warp has 16 rows of them, as tensor_cores.cuh has
// its sums, so a thread has parts of two: its rows 0 and 1.
#pragma once

#include "loops.cuh"

namespace stepgraph::device {

inline constexpr float log2_e = 1.4426950408889634F;

/// A tensor of [batch, heads, positions, width], or the same without the last.
template <long long batch_stride, long long head_stride, long long row_stride_>
struct Heads {
  static constexpr long long row_stride = row_stride_;

  __device__ static long long start(unsigned batch, unsigned head) {
    return batch * batch_stride + head * head_stride;
  }
};

__device__ inline float infinity() {
  return __uint_as_float(0x7f800000);
}

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Gives each sum with its row and its column.
template <int count, typename Visit>
__device__ void for_each_sum(float (&sums)[count][4], Visit visit) {
#pragma unroll
  for (int i = 0; i < 4 * count; ++i)
    visit(sums[i / 4][i % 4], i / 2 % 2, i / 4 * 8 + int(threadIdx.x % 4) * 2 + i % 2);
}

/// Makes a left factor of them.
template <typename T, int count>
__device__ void round_off(unsigned (&weights)[count / 2][4], const float (&wide)[count][4]) {
#pragma unroll
  for (int i = 0; i < 2 * count; ++i)
    weights[i / 4][i % 4] = pair_of(T(), wide[i / 2][i % 2 * 2], wide[i / 2][i % 2 * 2 + 1]);
}

/// The softmax of a thread's rows, whose scores come some at a time. A row whose scores are all
/// minus infinity gives zeros, as torch's does.
template <typename Plan>
class RunningSoftmax {
 public:
  /// Turns scores into weights, and shrinks the `sums` of the earlier ones to match.
  template <int count, int eights>
  __device__ void take(float (&scores)[count][4], float (&sums)[eights][4]) {
    constexpr float rate = Plan::scale * log2_e;
    float next[2] = {largest_[0], largest_[1]}, shrinks[2];
    for_each_sum(scores, [&](float score, int row, int) { next[row] = fmaxf(next[row], score); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      next[row] = fmaxf(next[row], __shfl_xor_sync(~0U, next[row], 1));
      next[row] = fmaxf(next[row], __shfl_xor_sync(~0U, next[row], 2));
      shrinks[row] = power_of_two((largest_[row] - next[row]) * rate);
      totals_[row] *= shrinks[row];
      largest_[row] = next[row];
    }
    for_each_sum(sums, [&](float& sum, int row, int) { sum *= shrinks[row]; });
    for_each_sum(scores, [&](float& score, int row, int) {
      totals_[row] += score = power_of_two((score - largest_[row]) * rate);
    });
  }

  /// Gives what a row's sums are to be multiplied by, and the logarithm of its total.
  __device__ void finish(float (&factors)[2], float (&logarithms)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      totals_[row] += __shfl_xor_sync(~0U, totals_[row], 1);
      totals_[row] += __shfl_xor_sync(~0U, totals_[row], 2);
      if (totals_[row] == 0) totals_[row] = 1, largest_[row] = 0;
      factors[row] = 1 / totals_[row];
      logarithms[row] = largest_[row] * Plan::scale + log(totals_[row]);
    }
  }

 private:
  float largest_[2] = {-3.4028234e38F, -3.4028234e38F};
  float totals_[2] = {};
};

/// A query's output times that one's gradient. `lanes` neighbours share the row, and all get it.
template <int width, int lanes, typename T>
__device__ float inner_product(const T* output, const T* gradient) {
  float sum = 0;
#pragma unroll
  for (int first = 0; first < width; first += 8 * lanes) {
    const int column = first + threadIdx.x % lanes * 8;
    if (first + 8 * lanes > width && column >= width) break;
    const Pack<T, 8> left = load_vector<T, 8>(8, output + column);
    const Pack<T, 8> right = load_vector<T, 8>(8, gradient + column);
#pragma unroll
    for (int j = 0; j < 8; ++j) sum += float(element(left, j)) * float(element(right, j));
  }
#pragma unroll
  for (int other = 1; other < lanes; other *= 2) sum += __shfl_xor_sync(~0U, sum, other);
  return sum;
}

}  // namespace stepgraph::device
