#pragma once

#include <cstdint>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::loops {

/// How a loop's elements are shared out. A block is `groups` × `lanes` threads. A group takes a
/// row, and each of its lanes takes `slots` vectors of `width` elements at a time.
struct Tiling {
  int64_t rows = 1;
  int64_t columns = 1;
  int width = 1;
  int slots = 1;
  int lanes = 1;
  int groups = 1;
  /// The slots lie in one column of several rows, so that what goes by column is loaded once.
  bool slots_go_down = false;
  /// Those rows are four neighbours, and a group has eight lanes. So a warp can store its rows of
  /// a column together, where `is_transposed`.
  bool slots_touch = false;
  /// Neighbouring threads are in neighbouring groups, for rows that lie side by side in memory.
  bool transposed = false;
  /// A warp has four rows of eight lanes, which share the draws that `runs_down` names.
  bool shares_draws = false;
  int64_t tiles = 1;   ///< blocks side by side in a row
  int64_t bands = 1;   ///< blocks one below the other
  int64_t chunks = 1;  ///< above 1, a row is too long for registers and is read again in each pass
  /// For a loop with a Tile: the rows of each matrix of its batch, which no band reaches over.
  int64_t matrix_rows = 0;

  int64_t blocks() const { return tiles * bands; }
  int threads() const { return (groups * lanes + 31) / 32 * 32; }
  int band_rows() const { return groups * (slots_go_down ? slots : 1); }
};

/// A transposed tiling gets exactly `threads`, if given, so that it can share a kernel.
Tiling tile(const Loop& loop, int threads = 0);

/// Whether it is a draw of which each four rows take one Philox block, as where eager's channels
/// come first and the loop's last.
bool runs_down(const Loop& loop, const Instruction& value, int64_t columns);

enum class Reach : uint8_t { vector, repeated, scattered };

/// How a thread reaches `width` elements of a row, given that buffers start at multiples of 16.
Reach reach_of(const RowsAndColumns& view, int width);

/// Whether it is a store of floating numbers that has vectors of four rows, and none of columns.
bool is_transposed(const Instruction& access, int64_t columns);

}  // namespace stepgraph::loops
