// A matmul that is too small to be worth staging in shared memory. Each warp loads its
// fragments straight from memory, and several warps share the depth of one tile.
//
// Tensor cores do not mind which rows, columns or terms a fragment holds, as long as both operands
// and the result agree. So a thread takes neighbours in memory, whichever way a matrix lies.
#pragma once

#include "loops.cuh"
#include "tensor_cores.cuh"

namespace stepgraph::device {

/// Tensor cores multiply float32 exactly only as float64.
enum class Precision { exact, tf32 };

/// An operand as `outer` × `depth`, where `outer` counts the result's rows or its columns.
template <int outer_, int depth_, long long outer_stride_, long long depth_stride_, bool aligned_>
struct Side {
  static constexpr int outer = outer_, depth = depth_;
  static constexpr long long outer_stride = outer_stride_, depth_stride = depth_stride_;
  static constexpr bool aligned = aligned_;
};

/// A thread's `count` rows or columns, each with some terms. Past the edges it holds zeros.
template <typename T, Precision precision, typename Layout, int count, int terms = 16 / sizeof(T)>
struct Fragment {
  static constexpr bool along_depth = Layout::depth_stride == 1;
  static constexpr int width = along_depth ? terms : count;
  static constexpr int vectors = along_depth ? count : terms;
  Pack<T, width> packs[vectors];

  /// Unless it is `ragged`, it reaches past no edge.
  template <bool ragged_outer, bool ragged_depth>
  __device__ void load(const T* matrix, int outer, int term) {
    constexpr int length = along_depth ? Layout::depth : Layout::outer;
    const int left = length - (along_depth ? term : outer);
#pragma unroll
    for (int i = 0; i < vectors; ++i) {
      const int at_outer = outer + (along_depth ? i : 0);
      const int at_term = term + (along_depth ? 0 : i);
      const T* first = matrix + at_outer * Layout::outer_stride + at_term * Layout::depth_stride;
      packs[i] = {};
      if ((ragged_outer && at_outer >= Layout::outer) || (ragged_depth && at_term >= Layout::depth))
        continue;
      const int taken = length % width == 0 ? width : min(left, width);
      if constexpr (Layout::aligned) {
        packs[i] = load_vector<T, width>(taken, first);
      } else {
        packs[i] = load_each<T, width>(taken, [&](int j) { return first + j; });
      }
    }
  }

  /// One of the registers that hold a row's or a column's terms.
  __device__ auto word(int outer, int place) const {
    if constexpr (sizeof(T) == 4) {
      const float value = along_depth ? packs[outer][place] : packs[place][outer];
      if constexpr (precision == Precision::exact) {
        return static_cast<double>(value);
      } else {
        return to_tf32(value);
      }
    } else if constexpr (along_depth) {
      return packs[outer].words[place];
    } else {
      return __byte_perm(packs[2 * place].words[outer / 2], packs[2 * place + 1].words[outer / 2],
                         outer % 2 == 0 ? 0x5410 : 0x7632);
    }
  }
};

alignas(16) extern __shared__ char dynamic_shared[];

/// The block's dynamic shared memory, from a byte on.
template <typename T>
__device__ T* shared_at(int offset) {
  return reinterpret_cast<T*>(dynamic_shared + offset);
}

/// A block's tile of `rows` × `columns`. `across` warps lie side by side in it, and `splits` share
/// the depth. A warp loads `at_once` fragments before it uses any.
template <typename T, Precision precision, typename Left, typename Right, int rows, int columns,
          int across, int splits, int at_once>
class Matmul {
 public:
  /// Needs nothing of the left operand, so it can run while that is still being made.
  __device__ void begin(const T* right, int first_column) {
    right_ = right;
    column_ = first_column + warp_column() + lane() / 4 * (each / 8);
#pragma unroll
    for (int i = 0; i < at_once; ++i) load_right(i, i);
  }

  /// Leaves each split's sums at the start of shared memory.
  __device__ void finish(const T* left, int first_row) {
    const int row = first_row + lane() / 4 * (rows / 8);
#pragma unroll 1
    for (int round = 0; round < rounds; round += at_once) {
      Fragment<T, precision, Left, rows / 8> lefts[at_once];
#pragma unroll
      for (int i = 0; i < at_once; ++i)
        lefts[i].template load<Left::outer % rows != 0, ragged_depth>(left, row, term(round + i));
#pragma unroll
      for (int i = 0; i < at_once; ++i) {
        add(lefts[i], rights_[i]);
        if (round + at_once < rounds) load_right(i, round + at_once + i);
      }
    }
    write_sums();
    __syncthreads();
  }

  /// Neighbours in a row of the tile.
  template <int width>
  __device__ static Pack<float, width> totals(int row, int column) {
    Pack<float, width> total = load_vector<float, width>(width, place(0, row, column));
#pragma unroll
    for (int split = 1; split < splits; ++split) {
      const Pack<float, width> part = load_vector<float, width>(width, place(split, row, column));
#pragma unroll
      for (int j = 0; j < width; ++j) total.words[j] += part[j];
    }
    return total;
  }

 private:
  static constexpr int each = columns / across;
  static constexpr int terms = 16 / sizeof(T);
  static constexpr int rounds = (Left::depth + 4 * terms * splits - 1) / (4 * terms * splits);
  static constexpr bool ragged_depth = Left::depth % (4 * terms * splits * at_once) != 0;
  static constexpr bool in_doubles = sizeof(T) == 4 && precision == Precision::exact;
  using Real = typename Choice<in_doubles, double, float>::type;
  using Word = typename Choice<in_doubles, double, unsigned>::type;

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int own_split() { return threadIdx.x / 32 % splits; }
  __device__ static int warp_column() { return across > 1 ? threadIdx.x / 32 / splits * each : 0; }
  __device__ static int term(int round) {
    return ((round * splits + own_split()) * 4 + lane() % 4) * terms;
  }
  __device__ static float* place(int split, int row, int column) {
    return shared_at<float>(0) + (split * rows + row) * (columns + 4) + column;
  }

  __device__ void load_right(int i, int round) {
    rights_[i].template load<Right::outer % columns != 0, ragged_depth>(right_, column_,
                                                                        term(round));
  }

  __device__ void add(const Fragment<T, precision, Left, rows / 8>& left,
                      const Fragment<T, precision, Right, each / 8>& right) {
#pragma unroll
    for (int place = 0; place < 4; place += 2) {
#pragma unroll
      for (int i = 0; i < rows / 16; ++i) {
        const Word a[4] = {left.word(2 * i, place), left.word(2 * i + 1, place),
                           left.word(2 * i, place + 1), left.word(2 * i + 1, place + 1)};
#pragma unroll
        for (int j = 0; j < each / 8; ++j) {
          multiply_add(T(), sums_[i][j], a, right.word(j, place), right.word(j, place + 1));
        }
      }
    }
  }

  __device__ void write_sums() const {
#pragma unroll
    for (int row = 0; row < rows / 8; ++row) {
      float values[each / 4];
#pragma unroll
      for (int j = 0; j < each / 4; ++j) {
        values[j] = sums_[row / 2][j % (each / 8)][row % 2 * 2 + j / (each / 8)];
      }
      store_vector(values, each / 4,
                   place(own_split(), lane() / 4 * (rows / 8) + row,
                         warp_column() + lane() % 4 * (each / 4)));
    }
  }

  const T* right_;
  int column_;
  Fragment<T, precision, Right, each / 8> rights_[at_once];
  Real sums_[rows / 16][each / 8][4] = {};
};

}  // namespace stepgraph::device
