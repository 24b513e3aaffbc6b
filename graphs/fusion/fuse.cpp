// Each loop looks back for one that it can merge with: one whose results it loads or overwrites, or
// one that loads what it loads. No call may lie on a path from the one to the other.
#include <algorithm>

#include "stepgraph/graphs/fusion/fusion.h"
#include "stepgraph/graphs/fusion/merge.h"

namespace stepgraph {
namespace {

using namespace fusion;

constexpr size_t most_values = 192;
constexpr size_t most_accesses = 24;
constexpr int64_t most_column_sums = 4;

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
      : rewriter_(std::move(program)), keep_scopes_(keep_scopes) {}

  Program run() && {
    for (int entry = 0; entry < rewriter_.size(); ++entry) {
      order_.push_back(entry);
      while (rewriter_[entry].loop && merge_into(entry)) {
      }
    }
    return std::move(rewriter_).finish(order_);
  }

 private:
  using Place = std::vector<int>::iterator;

  bool merge_into(int entry) {
    const Place own = std::ranges::find(order_.rbegin(), order_.rend(), entry).base() - 1;
    TouchSet itself;
    itself.add(rewriter_[entry]);
    TouchSet of_ancestors;
    std::set<int> ancestors;
    for (Place place = own; place != order_.begin() && own - place < window;) {
      const Entry& earlier = rewriter_[*--place];
      if (earlier.node.fence) break;
      const bool indirect = of_ancestors.conflicts_with(earlier);
      const bool direct = itself.conflicts_with(earlier);
      if (!indirect && earlier.loop &&
          (direct ||
           (ancestors.empty() && gain_by_sharing(*earlier.loop, *rewriter_[entry].loop))) &&
          try_merge(place, own, ancestors)) {
        return true;
      }
      if (!indirect && !direct) continue;
      of_ancestors.add(earlier);
      ancestors.insert(*place);
    }
    return false;
  }

  bool try_merge(Place first, Place second, const std::set<int>& ancestors) {
    const Entry& earlier = rewriter_[*first];
    const int entry = *second;
    if (keep_scopes_ && !same_scope(earlier.node, rewriter_[entry].node)) return false;
    const std::optional<Loop> loop =
        merged(rewriter_, *first, *earlier.loop, entry, *rewriter_[entry].loop);
    if (!loop || !is_small_enough(*loop)) return false;

    // It takes the second one's place, unless a call between them has to follow the first.
    TouchSet of_first;
    of_first.add(earlier);
    const bool moves_up = std::any_of(
        first + 1, second, [&](int other) { return of_first.conflicts_with(rewriter_[other]); });
    rewriter_.replace(entry, *loop, &earlier.node);
    rewriter_.remove(*first);
    if (moves_up) {
      std::stable_partition(first + 1, second + 1,
                            [&](int other) { return other == entry || ancestors.contains(other); });
    }
    order_.erase(first);
    return true;
  }

  Rewriter rewriter_;
  bool keep_scopes_;
  std::vector<int> order_;
};

}  // namespace

Program fuse_loops(Program program, bool keep_scopes) {
  return Fuser(std::move(program), keep_scopes).run();
}

const RegisterPass fuse_pass("fuse", [](Program p, const PassOptions& options) {
  return fuse_loops(std::move(p), options.keep_scopes);
});

}  // namespace stepgraph
