#include <algorithm>

#include "stepgraph/graphs/fusion/rewriter.h"

namespace stepgraph::fusion {
namespace {

// A loop with an element for each row of `other`, as one that repeats along those rows.
Loop along_rows(Loop loop, const Loop& other) {
  loop.elements = other.elements;
  loop.change_places([&](View view) {
    view.sizes.push_back(other.columns);
    view.strides.push_back(0);
    return view;
  });
  return loop;
}

// A loop that only gathers can take the shorter rows of one that sums over each head.
bool can_cut_rows(const Loop& loop, const Loop& other) {
  return other.reduces_rows() && loop.has(Op::gather) && loop.columns > other.columns &&
         loop.columns % other.columns == 0 && !loop.reduces_rows() && !loop.has(Op::column) &&
         !loop.has(Op::column_sum) && !loop.has(Op::scatter_add) && loop.matmul() == nullptr;
}

std::optional<Loop> in_sequence(const Loop& first, const Loop& later) {
  if (can_cut_rows(first, later)) {
    Loop cut = first;
    cut.columns = later.columns;
    return in_sequence(cut, later);
  }
  const bool by_row = later.columns == 0 && first.reduces_rows() &&
                      later.elements * first.columns == first.elements;
  if ((first.elements != later.elements && !by_row) ||
      (first.columns != 0 && later.columns != 0 && first.columns != later.columns)) {
    return std::nullopt;
  }
  const Loop second = by_row ? along_rows(later, first) : later;
  Loop loop = first;
  loop.columns = std::max(first.columns, second.columns);
  bool stale = false;
  const auto stored_value = [&](const View& view) -> std::optional<int> {
    for (const Instruction& effect : first.effects) {
      if (effect.op == Op::store && effect.view == view) {
        return loop.cast(effect.arguments[0], effect.type);
      }
    }
    return std::nullopt;
  };
  // Any other look at the first one's results would see memory as it was before.
  second.for_each_access([&](const Instruction& access) {
    for (const Instruction& effect : first.effects) {
      stale |=
          has_view(effect.op) && may_overlap(effect.view, access.view) &&
          (effect.op != Op::store || !is_element_access(access.op) || effect.view != access.view);
    }
  });
  if (stale) return std::nullopt;
  loop.add_effects(second, loop.add_values(second, stored_value));
  return loop;
}

// A part of a buffer that nothing has written may be loaded, but only after its first write.
bool loads_what_it_starts(const Rewriter& rewriter, const Loop& loop, int first) {
  return std::ranges::any_of(loop.values, [&](const Instruction& value) {
    const int buffer = value.view.buffer;
    return has_view(value.op) && rewriter.buffer(buffer).role == Buffer::Role::temporary &&
           rewriter.writes(first, buffer) && !rewriter.reads(first, buffer) &&
           *rewriter.users(buffer).begin() == first;
  });
}

}  // namespace

std::optional<Loop> merged(const Rewriter& rewriter, int first, const Loop& earlier, int second,
                           const Loop& later) {
  std::optional<Loop> loop = in_sequence(earlier, later);
  if (!loop || loads_what_it_starts(rewriter, *loop, first)) return std::nullopt;
  std::erase_if(loop->effects, [&](const Instruction& effect) {
    const int buffer = effect.view.buffer;
    return effect.op == Op::store && rewriter.is_private(buffer) &&
           std::ranges::all_of(rewriter.users(buffer), [&](int user) {
             return user == first || user == second || !rewriter.reads(user, buffer);
           });
  });
  loop->prune();
  return is_sound(*loop) ? loop : std::nullopt;
}

}  // namespace stepgraph::fusion
