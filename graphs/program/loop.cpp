#include "stepgraph/graphs/program/loop.h"

#include <algorithm>
#include <bit>

namespace stepgraph::loops {
namespace {

template <typename AnyLoop, typename Visit>
void visit_accesses(AnyLoop& loop, const Visit& visit) {
  for (auto* list : {&loop.values, &loop.effects}) {
    for (auto& instruction : *list) {
      if (has_view(instruction.op)) visit(instruction);
    }
  }
}

// The one column outside which a value is 0, as in the gradient of a class label's loss.
std::optional<int> only_column(const Loop& loop, int value) {
  const auto& values = loop.values;
  while (values[value].op == Op::cast) value = values[value].arguments[0];
  if (values[value].op != Op::where) return std::nullopt;
  const Instruction& test = values[values[value].arguments[0]];
  const Instruction& otherwise = values[values[value].arguments[2]];
  if (otherwise.op != Op::constant || otherwise.number != 0 || test.op != Op::eq ||
      values[test.arguments[0]].op != Op::column || !loop.per_row()[test.arguments[1]]) {
    return std::nullopt;
  }
  return test.arguments[1];
}

// An element may read what it alone writes. A row's threads meet at its reduction, so a row may
// too.
bool is_own_element(const Loop& loop, const Instruction& store, const Instruction& other) {
  if (store.op != Op::store || other.op != Op::load || store.view != other.view) return false;
  return distinct_elements(store.view) == loop.elements || loop.reduces_rows();
}

bool stores_each_once(const Loop& loop, const Instruction& store) {
  const int64_t distinct = distinct_elements(store.view);
  return distinct == loop.elements ||
         (loop.reduces_rows() && distinct * loop.columns == loop.elements &&
          repeats_along_rows(store.view, loop) && loop.per_row()[store.arguments[0]]);
}

bool has_one_index_each_row(const Loop& loop) {
  if (loop.columns == 0) return true;
  const std::vector<bool> per_row = loop.per_row();
  const auto fits = [&](const Instruction& user) -> bool {
    if (user.op == Op::pick) return per_row[user.arguments[1]];
    return (user.op != Op::gather && user.op != Op::scatter_add) || per_row[user.arguments[0]];
  };
  return std::ranges::all_of(loop.values, fits) && std::ranges::all_of(loop.effects, fits);
}

}  // namespace

bool Instruction::operator==(const Instruction& other) const {
  return op == other.op && type == other.type && arguments == other.arguments &&
         std::bit_cast<uint64_t>(number) == std::bit_cast<uint64_t>(other.number) &&
         view == other.view;
}

int Loop::add(Instruction value) {
  if (value.op == Op::cast) {
    const DType from = values[value.arguments[0]].type;
    if (value.type == from || value.type == widened(from)) return value.arguments[0];
    const Instruction& source = values[value.arguments[0]];
    if (source.op == Op::constant && value.type == DType::f32) {
      value = {.type = value.type, .number = static_cast<float>(source.number)};
    }
  }
  if (value.op == Op::row_sum) {
    if (const std::optional<int> column = only_column(*this, value.arguments[0])) {
      value.op = Op::pick;
      value.arguments.push_back(*column);
    }
  }
  const auto number = static_cast<int>(std::ranges::find(values, value) - values.begin());
  if (number == std::ssize(values)) values.push_back(std::move(value));
  return number;
}

int Loop::cast(int value, DType type) {
  return add({.op = Op::cast, .type = type, .arguments = {value}});
}

std::vector<int> Loop::add_values(const Loop& other,
                                  const std::function<std::optional<int>(const View&)>& replace) {
  std::vector<int> numbers;
  numbers.reserve(other.values.size());
  for (Instruction value : other.values) {
    for (int& argument : value.arguments) argument = numbers[argument];
    const std::optional<int> known = value.op == Op::load ? replace(value.view) : std::nullopt;
    numbers.push_back(known ? *known : add(std::move(value)));
  }
  return numbers;
}

void Loop::add_effects(const Loop& other, const std::vector<int>& numbers) {
  for (Instruction effect : other.effects) {
    for (int& argument : effect.arguments) argument = numbers[argument];
    std::erase_if(effects, [&](const Instruction& earlier) {
      return effect.op == Op::store && earlier.op == Op::store && earlier.view == effect.view;
    });
    effects.push_back(std::move(effect));
  }
}

void Loop::prune() {
  std::vector<bool> needed(values.size());
  for (const Instruction& effect : effects) {
    for (const int argument : effect.arguments) needed[argument] = true;
  }
  for (size_t value = values.size(); value-- > 0;) {
    if (!needed[value]) continue;
    for (const int argument : values[value].arguments) needed[argument] = true;
  }
  std::vector<int> numbers(values.size());
  std::vector<Instruction> kept;
  for (size_t value = 0; value < values.size(); ++value) {
    numbers[value] = static_cast<int>(kept.size());
    if (needed[value]) kept.push_back(std::move(values[value]));
  }
  values = std::move(kept);
  for (auto* list : {&values, &effects}) {
    for (Instruction& instruction : *list) {
      for (int& argument : instruction.arguments) argument = numbers[argument];
    }
  }
}

bool Loop::has(Op op) const {
  const std::vector<Instruction>& list = is_effect(op) ? effects : values;
  return std::ranges::find(list, op, &Instruction::op) != list.end();
}

bool Loop::reduces_rows() const {
  return std::ranges::any_of(values, is_row_reduction, &Instruction::op);
}

const Instruction* Loop::matmul() const {
  const auto found = std::ranges::find_if(values, is_matmul, &Instruction::op);
  return found == values.end() ? nullptr : &*found;
}

std::vector<bool> Loop::per_row() const {
  std::vector<bool> same;
  same.reserve(values.size());
  for (const Instruction& value : values) {
    if (value.op == Op::load) {
      same.push_back(repeats_along_rows(value.view, *this));
    } else if (value.op == Op::column || value.op == Op::bernoulli || has_view(value.op)) {
      same.push_back(false);
    } else {
      same.push_back(is_row_reduction(value.op) ||
                     std::ranges::all_of(value.arguments, [&](int i) -> bool { return same[i]; }));
    }
  }
  return same;
}

void Loop::for_each_access(const std::function<void(const Instruction&)>& visit) const {
  visit_accesses(*this, visit);
}

void Loop::change_each_access(const std::function<void(Instruction&)>& change) {
  visit_accesses(*this, change);
}

bool Loop::change_places(const std::function<std::optional<View>(const View&)>& change) {
  const auto goes_by_count = [&](const Instruction& value) {
    return value.op == Op::gather && value.view.sizes.back() != columns;
  };
  if (std::ranges::any_of(values, goes_by_count)) return false;
  for (auto* list : {&values, &effects}) {
    for (Instruction& instruction : *list) {
      if (!has_places(instruction.op)) continue;
      const std::optional<View> view = change(instruction.view);
      if (!view) return false;
      instruction.view = coalesced(*view);
    }
  }
  return true;
}

bool repeats_along_rows(const View& view, const Loop& loop) {
  return loop.columns == 1 || (view.strides.back() == 0 && view.sizes.back() % loop.columns == 0);
}

bool is_sound(const Loop& loop) {
  bool sound = loop.elements > 0 && (loop.columns <= most_columns_summed_both_ways ||
                                     !loop.has(Op::column_sum) || !loop.reduces_rows());
  loop.for_each_access([&](const Instruction& access) {
    sound = sound && (is_supported(access.view.dtype) || access.op == Op::factor) &&
            access.view.numel() > 0 &&
            (!is_element_access(access.op) || split_at(access.view, loop.columns));
  });
  for (const Instruction& value : loop.values)
    sound = sound && (value.op != Op::bernoulli || split_at(value.view, loop.columns));
  sound = sound && has_one_index_each_row(loop);
  for (const Instruction& effect : loop.effects) {
    if (!sound || !has_view(effect.op)) continue;
    sound = effect.op != Op::store || stores_each_once(loop, effect);
    loop.for_each_access([&](const Instruction& other) {
      // Each type of column sum takes shared memory of its own.
      if (effect.op == Op::column_sum && other.op == effect.op) sound &= other.type == effect.type;
      sound = sound && (&other == &effect || !may_overlap(effect.view, other.view) ||
                        is_own_element(loop, effect, other));
    });
  }
  return sound;
}

}  // namespace stepgraph::loops
