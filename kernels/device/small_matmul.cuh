// A matrix product that is too small to be worth staging in shared memory. Each warp loads its
// fragments straight from memory, and several warps share the depth of one tile.
//
// Tensor cores do not mind which rows, columns or terms a fragment holds, as long as both operands
// and the result agree. So a thread takes neighbours in memory, whichever way a matrix lies.
#pragma once

#include "loops.cuh"

namespace stepgraph::device {

/// An operand as `outer` × `depth`, where `outer` counts the result's rows or its columns.
template <int outer_, int depth_, long long outer_stride_, long long depth_stride_,
          long long batch_stride_, bool aligned_>
struct Side {
  static constexpr int outer = outer_, depth = depth_;
  static constexpr long long outer_stride = outer_stride_, depth_stride = depth_stride_;
  static constexpr long long batch_stride = batch_stride_;
  static constexpr bool aligned = aligned_;
};

/// A thread's `count` rows or columns, each with 16 bytes of terms. Past the edges it holds zeros.
template <typename T, typename Layout, int count>
struct Fragment {
  static constexpr int terms = 16 / sizeof(T);
  static constexpr bool along_depth = Layout::depth_stride == 1;
  static constexpr int width = along_depth ? terms : count;
  static constexpr int vectors = along_depth ? count : terms;
  Pack<T, width> packs[vectors];

  __device__ void load(const T* matrix, int outer, int term) {
    constexpr int length = along_depth ? Layout::depth : Layout::outer;
    const int left = length - (along_depth ? term : outer);
#pragma unroll
    for (int i = 0; i < vectors; ++i) {
      const int at_outer = outer + (along_depth ? i : 0);
      const int at_term = term + (along_depth ? 0 : i);
      const T* first = matrix + at_outer * Layout::outer_stride + at_term * Layout::depth_stride;
      packs[i] = {};
      if (at_outer >= Layout::outer || at_term >= Layout::depth) continue;
      const int taken = length % width == 0 ? width : min(left, width);
      if constexpr (Layout::aligned) {
        packs[i] = load_vector<T, width>(taken, first);
      } else {
        packs[i] = load_each<T, width>(taken, [&](int j) { return first + j; });
      }
    }
  }

  /// One of the four registers that hold a row's or a column's terms.
  __device__ unsigned word(int outer, int place) const {
    if constexpr (sizeof(T) == 4) {
      const float value = along_depth ? packs[outer][place] : packs[place][outer];
      unsigned rounded;
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
      return rounded;
    } else if constexpr (along_depth) {
      return packs[outer].words[place];
    } else {
      return __byte_perm(packs[2 * place].words[outer / 2], packs[2 * place + 1].words[outer / 2],
                         outer % 2 == 0 ? 0x5410 : 0x7632);
    }
  }
};

#define STEPGRAPH_MMA(Type, shape)                                                              \
  __device__ inline void multiply_add(Type, float (&c)[4], const unsigned (&a)[4], unsigned b0, \
                                      unsigned b1) {                                            \
    asm("mma.sync.aligned." shape                                                               \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "                                   \
        "{%0, %1, %2, %3};"                                                                     \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                        \
  }
STEPGRAPH_MMA(float, "m16n8k8.row.col.f32.tf32.tf32")
STEPGRAPH_MMA(BFloat16, "m16n8k16.row.col.f32.bf16.bf16")
STEPGRAPH_MMA(Half, "m16n8k16.row.col.f32.f16.f16")
#undef STEPGRAPH_MMA

/// A warp's share of the sums of a tile of `rows` × `columns`.
template <typename T, typename Left, typename Right, int rows, int columns>
struct TileSums {
  float sums[rows / 16][columns / 8][4] = {};

  __device__ void add(const Fragment<T, Left, rows / 8>& left,
                      const Fragment<T, Right, columns / 8>& right) {
#pragma unroll
    for (int place = 0; place < 4; place += 2) {
#pragma unroll
      for (int i = 0; i < rows / 16; ++i) {
        const unsigned a[4] = {left.word(2 * i, place), left.word(2 * i + 1, place),
                               left.word(2 * i, place + 1), left.word(2 * i + 1, place + 1)};
#pragma unroll
        for (int j = 0; j < columns / 8; ++j) {
          multiply_add(T(), sums[i][j], a, right.word(j, place), right.word(j, place + 1));
        }
      }
    }
  }

  template <int stride>
  __device__ void write(float (&tile)[rows][stride], int lane) const {
#pragma unroll
    for (int row = 0; row < rows / 8; ++row) {
      float values[columns / 4];
#pragma unroll
      for (int j = 0; j < columns / 4; ++j) {
        values[j] = sums[row / 2][j % (columns / 8)][row % 2 * 2 + j / (columns / 8)];
      }
      store_vector(values, columns / 4,
                   &tile[lane / 4 * (rows / 8) + row][lane % 4 * (columns / 4)]);
    }
  }
};

/// A block takes `tiles` tiles, each with `splits` warps. `finish(batch, row, column, count, sums)`
/// gets up to four neighbours of a row at a time.
template <typename T, typename Left, typename Right, int batches, int rows, int columns, int splits,
          int tiles, typename Finish>
__device__ void small_matmul(const T* left, const T* right, unsigned block, Finish finish) {
  constexpr int terms = 16 / sizeof(T);
  constexpr int rounds = (Left::depth + 4 * terms * splits - 1) / (4 * terms * splits);
  constexpr int at_once = rounds < 256 / (rows + columns) ? rounds : 256 / (rows + columns);
  constexpr int across = (Right::outer + columns - 1) / columns;
  constexpr int down = (Left::outer + rows - 1) / rows;
  alignas(16) __shared__ float shared[tiles][splits][rows][columns + 4];

  const int lane = threadIdx.x % 32, split = threadIdx.x / 32 % splits,
            own = threadIdx.x / 32 / splits;
  const unsigned tile = block * tiles + own;
  const int batch = tile / (across * down);
  const int row = tile / across % down * rows, column = tile % across * columns;
  await_earlier_kernels();
  if (batch < batches) {
    TileSums<T, Left, Right, rows, columns> sums;
#pragma unroll 1
    for (int round = 0; round < rounds; round += at_once) {
      Fragment<T, Left, rows / 8> lefts[at_once];
      Fragment<T, Right, columns / 8> rights[at_once];
#pragma unroll
      for (int i = 0; i < at_once; ++i) {
        const int term = (((round + i) * splits + split) * 4 + lane % 4) * terms;
        lefts[i].load(left + batch * Left::batch_stride, row + lane / 4 * (rows / 8), term);
        rights[i].load(right + batch * Right::batch_stride, column + lane / 4 * (columns / 8),
                       term);
      }
#pragma unroll
      for (int i = 0; i < at_once; ++i) sums.add(lefts[i], rights[i]);
    }
    sums.write(shared[own][split], lane);
  }
  __syncthreads();
  if (batch >= batches) return;
#pragma unroll
  for (int place = 4 * (split * 32 + lane); place < rows * columns; place += 4 * splits * 32) {
    const int i = place / columns, j = place % columns;
    if (row + i >= Left::outer || column + j >= Right::outer) continue;
    float totals[4] = {};
#pragma unroll
    for (int other = 0; other < splits; ++other) {
      const Pack<float, 4> part = load_vector<float, 4>(4, &shared[own][other][i][j]);
#pragma unroll
      for (int k = 0; k < 4; ++k) totals[k] += part[k];
    }
    finish(batch, row + i, column + j,
           Right::outer % 4 == 0 ? 4 : min(4, Right::outer - column - j), totals);
  }
}

}  // namespace stepgraph::device
