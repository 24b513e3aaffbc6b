#include "stepgraph/graphs/lower/builder.h"

#include <algorithm>

#include "stepgraph/support/mapped.h"

namespace stepgraph::lower {
namespace {

using loops::widened;

DType widest(const std::vector<Value>& operands) {
  for (const DType type : {DType::f64, DType::f32, DType::i64}) {
    if (std::ranges::any_of(operands, [&](Value v) { return widened(v.type()) == type; })) {
      return type;
    }
  }
  return DType::boolean;
}

Value make(Op op, DType type, const std::vector<Value>& operands) {
  return {operands[0].loop, operands[0].loop->add({op, type, mapped(operands, &Value::number)})};
}

}  // namespace

Value Value::like(double constant) const {
  return {loop, loop->add({.type = widened(type()), .number = constant})};
}

Value apply(Op op, const std::vector<Value>& operands) {
  const bool logical = op == Op::logical_not || op == Op::logical_and || op == Op::logical_or;
  const bool compares = op == Op::eq || op == Op::ne || op == Op::lt || op == Op::le;
  const DType type = logical ? DType::boolean : widest(operands);
  std::vector<Value> converted = operands;
  for (Value& operand : converted) operand = operand.to(type);
  return make(op, compares ? DType::boolean : type, converted);
}

Value where(Value condition, Value chosen, Value otherwise) {
  const DType type = widest({chosen, otherwise});
  return make(Op::where, type, {condition.to(DType::boolean), chosen.to(type), otherwise.to(type)});
}

Value add_product(Value a, Value b, Value c) {
  return apply(Op::add_product, {a, b, c});
}
Value above(Value value, Value limit) {
  return apply(Op::lt, {limit, value});
}
Value exp(Value value) {
  return apply(Op::exp, {value});
}
Value sigmoid(Value value) {
  return value.like(1) / (exp(-value) + 1);
}
Value log_sigmoid(Value value) {
  return apply(Op::minimum, {value, value.like(0)}) -
         apply(Op::log1p, {exp(-apply(Op::abs, {value}))});
}

Value row_sum(Value value) {
  return apply(Op::row_sum, {value});
}
Value row_mean(Value value) {
  return row_sum(value) * (1 / static_cast<double>(value.loop->columns));
}
Value row_max(Value value) {
  return apply(Op::row_max, {value});
}
Value pick(Value value, Value column) {
  return make(Op::pick, widened(value.type()), {value, column});
}

// The corrected two-pass algorithm. The differences from the first sum's mean add up to what that
// sum lost by rounding, and a kernel adds them in the same sweep as their squares.
Moments row_moments(Value value) {
  const auto count = static_cast<double>(value.loop->columns);
  const Value rough = row_mean(value);
  const Value apart = value - rough;
  const Value lost = row_sum(apart);
  const Value shift = lost / count;  // exact for a row of equal values, unlike a product
  const Value squares = add_product(row_sum(apart * apart), -lost, shift);
  return {rough + shift, apply(Op::maximum, {squares, squares.like(0)}) * (1 / count)};
}

Builder::Builder(std::vector<int64_t> sizes, std::vector<int> order, int64_t columns)
    : sizes_(std::move(sizes)),
      order_(std::move(order)),
      loop_{.elements = View{.sizes = sizes_}.numel(), .columns = columns} {
  need(loop_.elements > 0);
}

Builder::Builder(const View& tensor, const std::vector<bool>& marked) : Builder(tensor) {
  loop_.columns = 1;
  for (const int dimension :
       std::ranges::stable_partition(order_, [&](int i) { return !marked[i]; })) {
    loop_.columns *= sizes_[dimension];
  }
}

View Builder::in_order(const View& tensor) const {
  const std::optional<View> whole = expanded(tensor, sizes_);
  need(whole.has_value());
  return permuted(*whole, order_);
}

Value Builder::add(loops::Instruction value) {
  need(loops::is_supported(value.type) || value.op == Op::factor);
  value.view.written = false;
  return {&loop_, loop_.add(std::move(value))};
}

Value Builder::constant(double number, DType type) {
  return add({.type = type, .number = number});
}

Value Builder::column() {
  return add({Op::column, DType::i64});
}

Value Builder::load(const View& tensor) {
  return load_in_order(in_order(tensor));
}

Value Builder::load_in_order(const View& view) {
  return add({.op = Op::load, .type = view.dtype, .view = coalesced(view)});
}

Value Builder::gather(const View& table, Value row) {
  return add({.op = Op::gather, .type = table.dtype, .arguments = {row.number}, .view = table});
}

Value Builder::bernoulli(const View& state, int64_t limit, int64_t threads, int64_t run) {
  const auto word = [&](int64_t place) {
    return load_in_order(*expanded(narrowed(state, 0, place, 1), {loop_.elements})).number;
  };
  const auto fixed = [&](int64_t number) {
    return constant(static_cast<double>(number), DType::i64).number;
  };
  return add({.op = Op::bernoulli,
              .type = DType::boolean,
              .arguments = {word(0), word(1), fixed(limit), fixed(threads), fixed(run)},
              .view = contiguous_view(0, DType::f32, {loop_.elements})});
}

Value Builder::matmul(const View& left, const View& right, bool tf32) {
  return matmul({factor(left), factor(right)}, tf32);
}

Value Builder::matmul(const std::vector<Value>& factors, bool tf32) {
  return add({tf32 ? Op::tf32_matmul : Op::matmul, DType::f32, mapped(factors, &Value::number)});
}

Value Builder::factor(const View& matrix) {
  return add({.op = Op::factor, .type = matrix.dtype, .view = matrix});
}

Value Builder::windows(const View& images, const std::vector<int64_t>& constants) {
  const auto number = [&](int64_t each) {
    return constant(static_cast<double>(each), DType::i64).number;
  };
  return add({Op::windows, images.dtype, mapped(constants, number), 0, images});
}

void Builder::add_effect(Op op, View view, const std::vector<Value>& operands) {
  view.written = false;
  loop_.effects.push_back({op, view.dtype, mapped(operands, &Value::number), 0, std::move(view)});
}

void Builder::store(const View& tensor, Value value) {
  store_in_order(in_order(tensor), value);
}

// The store itself rounds a wide value.
void Builder::store_in_order(const View& view, Value value) {
  need(loops::is_supported(view.dtype));
  const bool same_kind = widened(value.type()) == widened(view.dtype);
  add_effect(Op::store, coalesced(view), {same_kind ? value : value.to(view.dtype)});
}

void Builder::sum_columns(const View& partial_sums, Value value) {
  add_effect(Op::column_sum, partial_sums, {value.to(partial_sums.dtype)});
}

void Builder::scatter_add(const View& table, Value row, Value value, Value wanted) {
  add_effect(Op::scatter_add, table, {row, value.to(table.dtype), wanted});
}

void Builder::atomic_max(const View& largest, Value value) {
  add_effect(Op::atomic_max, largest, {value.to(DType::f32)});
}

Value Builder::is_column(Value index) const {
  return apply(Op::logical_and, {apply(Op::le, {index.like(0), index}),
                                 above(index.like(static_cast<double>(loop_.columns)), index)});
}

void Builder::require(Value condition) {
  add_effect(Op::require, {.dtype = DType::boolean}, {condition});
}

}  // namespace stepgraph::lower
