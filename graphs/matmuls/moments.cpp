#include "stepgraph/graphs/matmuls/moments.h"

#include <algorithm>

#include "stepgraph/graphs/lower/builder.h"

namespace stepgraph::matmuls {
namespace {

using lower::Value;

// A value that is the same all down each column of `sums`, as one for each row of `totals`.
std::optional<int> turned(const Loop& sums, int number, Loop& totals) {
  Instruction value = sums.values[number];
  if (value.op == Op::load) {
    const auto [rows, columns] = *split_at(value.view, sums.columns);
    if (distinct_elements(rows) != 1) return std::nullopt;
    value.view.sizes = columns.sizes;
    value.view.strides = columns.strides;
    value.view.sizes.push_back(totals.columns);
    value.view.strides.push_back(0);
    value.view = coalesced(value.view);
  } else if (!loops::is_arithmetic(value.op)) {
    return std::nullopt;
  }
  for (int& argument : value.arguments) {
    const std::optional<int> own = turned(sums, argument, totals);
    if (!own) return std::nullopt;
    argument = *own;
  }
  return totals.add(std::move(value));
}

// `shift` is a value of `sums`, whose two effects are the partial sums.
std::optional<Loop> with_late_shift(const Loop& before, const Loop& sums, int shift) {
  Loop totals{.elements = before.elements, .columns = before.columns};
  const std::optional<int> own_shift = turned(sums, shift, totals);
  if (!own_shift) return std::nullopt;
  std::vector<View> partials;
  std::vector<Value> whole;
  for (const Instruction& effect : sums.effects) {
    partials.push_back(coalesced(permuted(effect.view, {1, 0})));
    const int load = totals.add({.op = Op::load, .type = effect.type, .view = partials.back()});
    whole.push_back(row_sum(Value{&totals, load}.to(DType::f64)));
  }
  const Value centre = Value{&totals, *own_shift}.to(DType::f64);
  const Value first = whole[0] - centre * static_cast<double>(sums.rows());
  const std::array shifted{first, whole[1] - centre * (whole[0] + first)};

  const auto partial_of = [&](const Instruction& value) {
    return static_cast<size_t>(std::ranges::find(partials, value.view) - partials.begin());
  };
  std::vector<int> numbers;
  int found = 0;
  for (Instruction value : before.values) {
    const size_t which =
        value.op == Op::row_sum ? partial_of(before.values[value.arguments[0]]) : 2;
    for (int& argument : value.arguments) argument = numbers[argument];
    found += which < 2 ? 1 : 0;
    numbers.push_back(which < 2 ? shifted.at(which).to(DType::f32).number : totals.add(value));
  }
  totals.add_effects(before, numbers);
  totals.prune();
  return found == 2 && is_sound(totals) ? std::optional(totals) : std::nullopt;
}

}  // namespace

std::optional<Unshifted> without_shift(const Rewriter& rewriter, int entry) {
  Loop sums = rewriter[entry].loop.value();
  const auto is_sum = [](const Instruction& effect) { return effect.op == Op::column_sum; };
  if (sums.effects.size() != 2 || !std::ranges::all_of(sums.effects, is_sum)) return std::nullopt;
  const int apart = sums.effects[0].arguments[0];
  const Instruction difference = sums.values[apart];
  const Instruction square{Op::mul, DType::f32, {apart, apart}};
  const std::set<int>& users = rewriter.users(sums.effects[0].view.buffer);
  const int reader = *users.rbegin();
  if (difference.op != Op::sub || sums.values[difference.arguments[0]].type != DType::bf16 ||
      sums.values[sums.effects[1].arguments[0]] != square || users.size() != 2 ||
      rewriter.users(sums.effects[1].view.buffer) != users || !rewriter[reader].loop ||
      rewriter[reader].loop->columns != sums.effects[0].view.sizes[0] ||
      rewriter[reader].loop->rows() != sums.columns)
    return std::nullopt;
  const int shift = difference.arguments[1];
  const std::optional<Loop> totals = with_late_shift(*rewriter[reader].loop, sums, shift);
  const auto is_kept = [&](const Instruction& value) {
    return value.op != Op::load || rewriter.reads(reader, value.view.buffer);
  };
  if (!totals || !std::ranges::all_of(totals->values, is_kept)) return std::nullopt;
  const auto follow_up = [=](Rewriter& edited) {
    edited.replace(reader, with_late_shift(edited[reader].loop.value(), sums, shift).value());
  };
  const Value element{&sums, difference.arguments[0]};
  sums.effects[0].arguments = {element.number};
  sums.effects[1].arguments = {(element * element).number};
  sums.prune();
  return Unshifted{std::move(sums), follow_up};
}

}  // namespace stepgraph::matmuls
