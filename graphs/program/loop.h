#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "stepgraph/graphs/program/loop_ops.h"
#include "stepgraph/graphs/program/views.h"

namespace stepgraph::loops {

inline constexpr std::string_view loops_op = "stepgraph::loops_";

struct Instruction {
  Op op = Op::constant;
  DType type = DType::f32;     ///< holds the value exactly; `widened` of it is how it is kept
  std::vector<int> arguments;  ///< earlier values
  double number = 0;           ///< of a constant
  View view;                   ///< coalesced for a load or a store, else a matrix

  bool operator==(const Instruction& other) const;
};

/// What one block takes of a loop that has a matmul or is in a chain. The passes choose it.
struct Tile {
  int rows = 0;  ///< 0 for any other loop
  int columns = 0;
  int across = 1;  ///< warps side by side
  int splits = 1;  ///< warps that share a matmul's depth

  int warps() const { return across * splits; }
  bool operator==(const Tile&) const = default;
};

/// What one generated kernel does for each of `elements` elements. All values are computed from
/// memory as it was before the loop, and then the effects happen.
///
/// Each view has strides of its own over one count of the elements, so loops over tensors of
/// different shapes can merge. A store whose view repeats along a row stores once for the row.
struct Loop {
  int64_t elements = 1;
  int64_t columns = 0;  ///< 0 while no instruction knows of rows
  std::vector<Instruction> values;
  std::vector<Instruction> effects;
  Tile tile;
  /// It is in a chain with the loop before it, and sees what the earlier ones wrote to its own
  /// rows.
  bool follows = false;
  /// Its right factor is complete before the kernel that precedes it ends.
  bool early = false;

  /// Returns the value's number, which is an earlier one's if that is the same.
  int add(Instruction value);
  int cast(int value, DType type);
  /// Adds `other`'s values, and returns their numbers here. `replace` may give one for a load.
  std::vector<int> add_values(const Loop& other,
                              const std::function<std::optional<int>(const View&)>& replace);

  /// Adds `other`'s effects, given the numbers of its values here. A store replaces an equal one.
  void add_effects(const Loop& other, const std::vector<int>& numbers);

  /// Drops the values that no effect needs.
  void prune();

  bool has(Op op) const;
  bool reduces_rows() const;
  int64_t rows() const { return elements / columns; }
  /// Null without one. Only a staged loop may have a second, its twin, with the same left factor.
  const Instruction* matmul() const;
  const Instruction& left() const { return values[matmul()->arguments[0]]; }
  const Instruction& right() const { return values[matmul()->arguments[1]]; }
  /// For each value, whether it is the same all along a row. It needs `columns`.
  std::vector<bool> per_row() const;

  /// Visits the instructions that read or write memory: the values, then the effects.
  void for_each_access(const std::function<void(const Instruction&)>& visit) const;
  void change_each_access(const std::function<void(Instruction&)>& change);
  /// Counts the elements anew: `change` gives each view that goes by element, or else nothing.
  /// Returns whether it gave them all.
  bool change_places(const std::function<std::optional<View>(const View&)>& change);
};

/// The most columns that a loop may have if it sums over both rows and columns, since a block then
/// holds a whole row of sums in registers.
inline constexpr int64_t most_columns_summed_both_ways = 8192;

/// Whether a kernel can run it: each view divides into rows, and no element touches memory that
/// another one writes.
bool is_sound(const Loop& loop);

/// Whether a view of `loop` is the same all along each row.
bool repeats_along_rows(const View& view, const Loop& loop);

}  // namespace stepgraph::loops
