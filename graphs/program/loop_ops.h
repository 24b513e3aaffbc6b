#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "stepgraph/graphs/program/dtype.h"

namespace stepgraph::loops {

/// What a loop's instructions do. A row is `Loop::columns` elements in a run.
enum class Op : uint8_t {
  constant,
  column,  ///< the element's place in its row
  load,
  /// (index): the element in this column of that row of a table. A table's row may be as long as
  /// several of the loop's, which then go through it in turn.
  gather,
  /// (seed, counter, limit, threads, run): whether the element's 32 random bits are below the
  /// limit. Its view gives no memory, but each element's place in the tensor that ATen would fill,
  /// whose `threads` take `run` elements at a time. The last three are constants.
  bernoulli,
  factor,  ///< a matrix, a batch of them or the offsets of groups, which only a matmul takes
  /// A left factor with a row for each window on some images. The right one has a matrix for each
  /// tap. Its arguments are the constants of a `Windows`.
  windows,
  /// (left, right): this element of their product. With the offsets of groups as a third factor, it
  /// is that of `aten::_grouped_mm`.
  matmul,
  tf32_matmul,  ///< the same, of float32 that is rounded to TF32
  low_rank,     ///< (left, right): a further product, of little depth, rounded to its factors' type
  cast,

  neg,
  abs,
  exp,
  expm1,
  log,
  log1p,
  sqrt,
  rsqrt,
  tanh,
  erf,
  sin,
  cos,
  floor,
  logistic,  ///< a sigmoid with an absolute, not a relative, error of one rounding
  fast_exp,  ///< of a number up to 0, with an error like that of rounding the number
  logical_not,
  add,
  sub,
  mul,
  div,
  pow,
  maximum,
  minimum,
  eq,
  ne,
  lt,
  le,
  logical_and,
  logical_or,
  where,
  add_product,  ///< a + b × c

  row_sum,
  row_max,
  pick,  ///< (value, column): the value in that column of the row, or 0 if there is none

  store,
  column_sum,   ///< (value): writes rows that add up to the sum over all rows
  scatter_add,  ///< (index, value, wanted): adds to that row of a table, in any order
  atomic_max,   ///< (value): raises one float32 to the value, which is not negative
  hold,         ///< (value): keeps what a store writes on the chip, as the next loop's left factor
  require,      ///< (condition): fails the step, as ATen does for an index out of range
};

struct OpInfo {
  Op op;
  std::string_view name;
  /// Set for element-wise arithmetic: its CUDA expression, and the ATen operator that equals it.
  std::string_view cuda;
  std::string_view aten;
};

const OpInfo& info(Op op);
std::optional<Op> op_named(std::string_view name);

constexpr bool is_effect(Op op) {
  return op >= Op::store;
}
/// It needs no memory and no other element.
constexpr bool is_arithmetic(Op op) {
  return op == Op::constant || (op >= Op::cast && op <= Op::add_product);
}
constexpr bool is_row_reduction(Op op) {
  return op == Op::row_sum || op == Op::row_max || op == Op::pick;
}
constexpr bool is_matmul(Op op) {
  return op == Op::matmul || op == Op::tf32_matmul;
}
constexpr bool is_factor(Op op) {
  return op == Op::factor || op == Op::windows;
}
/// Its view has an element for each of the loop's.
constexpr bool is_element_access(Op op) {
  return op == Op::load || op == Op::store;
}
/// Its view has to follow when the loop's elements are counted in another way.
constexpr bool has_places(Op op) {
  return is_element_access(op) || op == Op::bernoulli;
}
/// It reaches memory.
constexpr bool has_view(Op op) {
  return is_element_access(op) || op == Op::gather || is_factor(op) || op == Op::column_sum ||
         op == Op::scatter_add || op == Op::atomic_max;
}

bool is_floating(DType dtype);
/// Whether it is bf16 or fp16.
bool is_half(DType dtype);
/// Whether loops can load and store it.
bool is_supported(DType dtype);
/// The type that holds such a value and does its arithmetic: f32, f64, i64 or bool.
DType widened(DType dtype);

}  // namespace stepgraph::loops
