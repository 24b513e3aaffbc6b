#pragma once

#include <cstdint>
#include <vector>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::lower {

using loops::Op;

/// Thrown where a rule meets a form of its call that it does not cover. The call then stays ATen's.
struct Declined {};

inline void need(bool condition) {
  if (!condition) throw Declined();
}

struct Value;
Value apply(Op op, const std::vector<Value>& operands);

/// A value of a loop that is being built. Arithmetic is in the widest of its operands' wide types,
/// and a plain number takes the type of the value beside it.
struct Value {
  loops::Loop* loop = nullptr;
  int number = 0;

  DType type() const { return loop->values[number].type; }
  /// Rounds to a type.
  Value to(DType type) const { return {loop, loop->cast(number, type)}; }
  /// A constant of this value's wide type.
  Value like(double constant) const;

  friend Value operator-(Value a) { return apply(Op::neg, {a}); }
  friend Value operator+(Value a, Value b) { return apply(Op::add, {a, b}); }
  friend Value operator-(Value a, Value b) { return apply(Op::sub, {a, b}); }
  friend Value operator*(Value a, Value b) { return apply(Op::mul, {a, b}); }
  friend Value operator/(Value a, Value b) { return apply(Op::div, {a, b}); }
  friend Value operator+(Value a, double b) { return a + a.like(b); }
  friend Value operator-(double a, Value b) { return b.like(a) - b; }
  friend Value operator*(Value a, double b) { return b == 1 ? a : a * a.like(b); }
  friend Value operator/(Value a, double b) { return b == 1 ? a : a / a.like(b); }
};

Value where(Value condition, Value chosen, Value otherwise);
/// a + b × c
Value add_product(Value a, Value b, Value c);
Value above(Value value, Value limit);
Value exp(Value value);
Value sigmoid(Value value);
Value log_sigmoid(Value value);
Value row_sum(Value value);
Value row_mean(Value value);
Value row_max(Value value);
Value pick(Value value, Value column);

struct Moments {
  Value mean;
  Value variance;  ///< without Bessel's correction
};

/// They keep their digits however large the mean is beside the deviation.
Moments row_moments(Value value);

/// Builds a loop over tensors that broadcast to one shape.
class Builder {
 public:
  /// The loop goes through the dimensions in `order`, the last one fastest.
  Builder(std::vector<int64_t> sizes, std::vector<int> order, int64_t columns = 0);
  /// Goes through a tensor in the order of its memory.
  explicit Builder(const View& tensor) : Builder(tensor.sizes, memory_order(tensor)) {}
  /// The same, but the dimensions that are `marked` come last and make up a row.
  Builder(const View& tensor, const std::vector<bool>& marked);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Value constant(double number, DType type);
  Value column();
  Value load(const View& tensor);
  /// `view` has the loop's elements in the loop's order, in any shape.
  Value load_in_order(const View& view);
  Value gather(const View& table, Value row);
  /// As Op::bernoulli says, for a tensor that is dense in the loop's order. `state` has the seed
  /// and the counter.
  Value bernoulli(const View& state, int64_t limit, int64_t threads, int64_t run);
  /// The loop's rows and columns are the matmul's.
  Value matmul(const View& left, const View& right, bool tf32);
  /// The same for values of `factor` or `windows`.
  Value matmul(const std::vector<Value>& factors, bool tf32);
  Value factor(const View& matrix);
  Value windows(const View& images, const std::vector<int64_t>& constants);

  void store(const View& tensor, Value value);
  void store_in_order(const View& view, Value value);
  void sum_columns(const View& partial_sums, Value value);
  void scatter_add(const View& table, Value row, Value value, Value wanted);
  void atomic_max(const View& largest, Value value);
  void require(Value condition);
  /// Whether an index names a place in a row.
  Value is_column(Value index) const;

  const loops::Loop& loop() const { return loop_; }

 private:
  View in_order(const View& tensor) const;
  Value add(loops::Instruction value);
  void add_effect(Op op, View view, const std::vector<Value>& operands);

  std::vector<int64_t> sizes_;
  std::vector<int> order_;
  loops::Loop loop_;
};

}  // namespace stepgraph::lower
