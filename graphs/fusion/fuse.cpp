// Each loop looks back for one that it can merge with: one whose results it loads or overwrites, or
// one that loads what it loads. No call may lie on a path from the one to the other.
#include <algorithm>
#include <unordered_map>

#include "stepgraph/graphs/fusion/draft.h"
#include "stepgraph/graphs/fusion/fusion.h"

namespace stepgraph {
namespace {

using namespace fusion;

constexpr int window = 256;  // calls to look back over, which keeps the pass linear
constexpr size_t most_values = 192;
constexpr size_t most_accesses = 24;
constexpr int64_t most_column_sums = 4;

class TouchSet {
 public:
  void add(const Entry& entry) {
    for (const Touch& touch : entry.touches) by_buffer_.emplace(touch.view.buffer, &touch);
  }

  bool empty() const { return by_buffer_.empty(); }

  bool conflicts_with(const Entry& entry) const {
    return std::ranges::any_of(entry.touches, [&](const Touch& touch) {
      const auto [begin, end] = by_buffer_.equal_range(touch.view.buffer);
      return std::any_of(begin, end, [&](auto& known) { return conflict(touch, *known.second); });
    });
  }

 private:
  std::unordered_multimap<int, const Touch*> by_buffer_;
};

// A loop with an element for each row of `other`, as one that repeats along those rows.
Loop along_rows(Loop loop, const Loop& other) {
  loop.elements = other.elements;
  loop.change_each_access([&](Instruction& access) {
    access.view.sizes.push_back(other.columns);
    access.view.strides.push_back(0);
    access.view = coalesced(access.view);
  });
  return loop;
}

std::optional<Loop> merged(const Loop& first, const Loop& later) {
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

// Two reductions of different rows would take turns in one block for no gain.
bool gain_by_sharing(const Loop& first, const Loop& second) {
  const bool suit = first.has(Op::column_sum) || second.has(Op::column_sum) ||
                    (!first.reduces_rows() && !second.reduces_rows());
  return suit && first.elements == second.elements &&
         std::ranges::any_of(second.values, [&](const Instruction& value) {
           return value.op == Op::load && distinct_elements(value.view) == second.elements &&
                  std::ranges::find(first.values, value) != first.values.end();
         });
}

bool is_small_enough(const Loop& loop) {
  size_t accesses = 0;
  loop.for_each_access([&](const Instruction&) { ++accesses; });
  return loop.values.size() <= most_values && accesses <= most_accesses &&
         std::ranges::count(loop.effects, Op::column_sum, &Instruction::op) <= most_column_sums;
}

class Fuser {
 public:
  Fuser(Program program, bool keep_scopes)
      : draft_(std::move(program)), keep_scopes_(keep_scopes) {}

  Program run() && {
    for (int entry = 0; entry < draft_.size(); ++entry) {
      order_.push_back(entry);
      while (draft_[entry].loop && merge_into(entry)) {
      }
    }
    return std::move(draft_).finish(order_);
  }

 private:
  using Place = std::vector<int>::iterator;

  bool merge_into(int entry) {
    const Place own = std::ranges::find(order_.rbegin(), order_.rend(), entry).base() - 1;
    TouchSet itself;
    itself.add(draft_[entry]);
    TouchSet of_ancestors;
    std::set<int> ancestors;
    for (Place place = own; place != order_.begin() && own - place < window;) {
      const Entry& earlier = draft_[*--place];
      if (earlier.node.fence) break;
      const bool indirect = of_ancestors.conflicts_with(earlier);
      const bool direct = itself.conflicts_with(earlier);
      if (!indirect && earlier.loop &&
          (direct || (ancestors.empty() && gain_by_sharing(*earlier.loop, *draft_[entry].loop))) &&
          try_merge(place, own, ancestors)) {
        return true;
      }
      if (!indirect && !direct) continue;
      of_ancestors.add(earlier);
      ancestors.insert(*place);
    }
    return false;
  }

  // A part of a buffer that nothing has written may be loaded, but only after its first write.
  bool loads_what_it_starts(const Loop& loop, int first) const {
    return std::ranges::any_of(loop.values, [&](const Instruction& value) {
      const int buffer = value.view.buffer;
      return has_view(value.op) && draft_.buffer(buffer).role == Buffer::Role::temporary &&
             draft_.writes(first, buffer) && !draft_.reads(first, buffer) &&
             *draft_.users(buffer).begin() == first;
    });
  }

  bool try_merge(Place first, Place second, const std::set<int>& ancestors) {
    const Entry& earlier = draft_[*first];
    const int entry = *second;
    if (keep_scopes_ && !same_scope(earlier.node, draft_[entry].node)) return false;
    std::optional<Loop> loop = merged(*earlier.loop, *draft_[entry].loop);
    if (!loop || loads_what_it_starts(*loop, *first)) return false;
    std::erase_if(loop->effects, [&](const Instruction& effect) {
      const int buffer = effect.view.buffer;
      return effect.op == Op::store && draft_.is_private(buffer) &&
             std::ranges::all_of(draft_.users(buffer), [&](int user) {
               return user == *first || user == entry || !draft_.reads(user, buffer);
             });
    });
    loop->prune();
    if (!is_small_enough(*loop) || !is_sound(*loop)) return false;

    // It takes the second one's place, unless a call between them has to follow the first.
    TouchSet of_first;
    of_first.add(earlier);
    const bool moves_up = std::any_of(
        first + 1, second, [&](int other) { return of_first.conflicts_with(draft_[other]); });
    draft_.replace(entry, *loop, &earlier.node);
    draft_.remove(*first);
    if (moves_up) {
      std::stable_partition(first + 1, second + 1,
                            [&](int other) { return other == entry || ancestors.contains(other); });
    }
    order_.erase(first);
    return true;
  }

  Draft draft_;
  bool keep_scopes_;
  std::vector<int> order_;
};

}  // namespace

Program fuse_loops(Program program, bool keep_scopes) {
  return Fuser(std::move(program), keep_scopes).run();
}

}  // namespace stepgraph
