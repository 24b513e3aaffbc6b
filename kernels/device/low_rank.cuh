// A matmul of little depth, such as LoRA's second, within a staged matmul's epilogue. Each warp
// makes its own 16 rows of it, from factors that it loads itself.
#pragma once

#include "matmuls.cuh"

namespace stepgraph::device {

/// Lane 8r + c gets rows 4r to 4r + 3 of the warp's, in its `width` columns from `width` c on. All
/// lanes call it. The tensor cores make the transpose, in which lane 4c + r holds just those.
template <typename Left, typename Right, typename T, int width>
__device__ void low_rank(Pack<T, width> (&packs)[4], const T* left, const T* right, int first_row,
                         int first_column) {
  const int lane = threadIdx.x % 32;
  float sums[width / 2][2][4] = {};
#pragma unroll
  for (int first = 0; first < Left::depth; first += 16) {
    constexpr bool ragged = Left::depth % 16 != 0;
    Fragment<T, Precision::exact, Left, 2, 4> rows;
    Fragment<T, Precision::exact, Right, width, 4> columns;
    rows.template load<Left::outer % 64 != 0, ragged>(left, first_row + lane / 4 * 2,
                                                      first + lane % 4 * 4);
    columns.template load<Right::outer % (8 * width) != 0, ragged>(
        right, first_column + lane / 4 * width, first + lane % 4 * 4);
#pragma unroll
    for (int i = 0; i < width / 2; ++i) {
      const unsigned a[4] = {columns.word(2 * i, 0), columns.word(2 * i + 1, 0),
                             columns.word(2 * i, 1), columns.word(2 * i + 1, 1)};
#pragma unroll
      for (int j = 0; j < 2; ++j)
        multiply_add(T(), sums[i][j], a, rows.word(j, 0), rows.word(j, 1));
    }
  }
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int i = 0; i < width / 2; ++i) {
      const float (&own)[4] = sums[i][k % 2];
      packs[k].words[i] =
          __shfl_sync(~0U, pair_of(T(), own[k / 2], own[2 + k / 2]), lane % 8 * 4 + lane / 8);
    }
  }
}

}  // namespace stepgraph::device
