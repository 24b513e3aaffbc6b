// How one step of a staged matmul's factors gets to shared memory. The left one comes first, as 128
// rows of 128 bytes or as two boxes of 64 × 64, and the right one follows in the same form.
#pragma once

#include "hopper.cuh"
#include "staged_tiles.cuh"

namespace stepgraph::device {

inline constexpr int box_bytes = 64 * 128;

/// The left factor's, and then those of the right ones.
template <int twins>
struct TensorMaps {
  TensorMap at[1 + twins];
};

template <typename Plan>
class StagedCopies {
  using Own = Tiles<Plan>;

 public:
  __device__ StagedCopies(const TensorMaps<Plan::twins>& maps, const Tile& tile)
      : maps_(maps), tile_(tile) {}

  __device__ void start(unsigned to, int step, Barrier done) const {
    const int tap = Plan::taps > 1 ? step / Own::steps_each_tap : 0;
    int term = (step - tap * Own::steps_each_tap) * Own::terms;
    int matrix = tile_.matrix;
    if constexpr (Plan::groups == Groups::depth) {
      // These maps have a matrix of 64 terms from each term on. A short step begins before its
      // matrix, where the copy gives zeros.
      matrix = tile_.begin + term;
      term = min(tile_.end - matrix - Own::terms, 0);
    }
    if constexpr (Plan::has_windows) {
      copy_left_windows(to, tap, term, done);
    } else {
      copy_factor<Plan::left_along_depth, Plan::rows, 128, 1>(
          to, maps_.at[0], Plan::groups == Groups::rows ? 0 : matrix, tile_.row, term, done);
    }
#pragma unroll
    for (int twin = 0; twin < Plan::twins; ++twin) {
      copy_factor<Plan::right_along_depth, Plan::columns, Own::columns, Plan::cluster>(
          to + 128 * (128 + twin * Own::columns), maps_.at[1 + twin], matrix + tap, tile_.column,
          term, done);
    }
  }

 private:
  // The copy engine is slow to fill a box with zeros, and nothing uses one that lies past the edge.
  template <int size>
  __device__ static int inside(int first) {
    return first < size ? first : 0;
  }

  // Each of `blocks` copies its share to all of them.
  template <bool along_depth, int size, int length, int blocks>
  __device__ static void copy_factor(unsigned to, const TensorMap& map, int matrix, int first,
                                     int term, Barrier done) {
    const int share = Own::own_block() % blocks * (along_depth ? length : 64) / blocks;
    if constexpr (along_depth) {
      copy_box<blocks>(to + 128 * share, map, term, inside<size>(first + share), matrix, done);
    } else {
#pragma unroll
      for (int box = 0; box < length / 64; ++box) {
        copy_box<blocks>(to + box * box_bytes + 128 * share, map, inside<size>(first + 64 * box),
                         term + share, matrix, done);
      }
    }
  }

  __device__ void copy_left_windows(unsigned to, int tap, int channel, Barrier done) const {
    using Down = typename Plan::Down;
    using Across = typename Plan::Across;
    const unsigned row = inside<Plan::rows>(tile_.row);
    copy_windows(to, maps_.at[0], channel, Across::corner(row % Across::windows),
                 Down::corner(row / Across::windows % Down::windows),
                 row / (Across::windows * Down::windows), Across::reach(tap % Across::taps),
                 Down::reach(tap / Across::taps), done);
  }

  const TensorMaps<Plan::twins>& maps_;
  const Tile& tile_;
};

/// A convolution's windows along one side of its images.
template <int windows_, int taps_, int stride, int first_corner, int dilation>
struct WindowAxis {
  static constexpr unsigned windows = windows_, taps = taps_;

  __device__ static int corner(int window) { return first_corner + window * stride; }
  /// From a window's corner to a tap. With a negative dilation the taps run backwards.
  __device__ static int reach(int tap) { return (dilation < 0 ? tap + 1 - taps_ : tap) * dilation; }
};

}  // namespace stepgraph::device
