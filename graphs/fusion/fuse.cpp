// Each loop looks back for one that it can merge with: one whose results it loads or overwrites, or
// one that loads what it loads. No call may lie on a path from the one to the other.
#include <algorithm>

#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/collectives.h"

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

using Position = std::vector<int>::iterator;

bool try_merge(Rewriter& rewriter, Position first, Position second,
               const std::set<int>& ancestors) {
  const Entry& earlier = rewriter[*first];
  const int entry = *second;
  std::optional<Loop> loop = merged(rewriter, *first, *earlier.loop, entry, *rewriter[entry].loop);
  if (const auto both = loop ? std::nullopt : lined_up(*earlier.loop, *rewriter[entry].loop))
    loop = merged(rewriter, *first, both->first, entry, both->second);
  if (!loop || !is_small_enough(*loop)) return false;

  // It takes the second one's place, unless a call between them has to follow the first.
  TouchSet of_first;
  of_first.add(earlier);
  const bool moves_up = std::any_of(
      first + 1, second, [&](int other) { return of_first.conflicts_with(rewriter[other]); });
  rewriter.replace(entry, *loop, &earlier.node);
  rewriter.remove(*first);
  if (moves_up) {
    std::stable_partition(first + 1, second + 1,
                          [&](int other) { return other == entry || ancestors.contains(other); });
  }
  return true;
}

bool merge_into(Rewriter& rewriter, std::vector<int>& order, int entry, bool keep_scopes) {
  const Position own = std::ranges::find(order.rbegin(), order.rend(), entry).base() - 1;
  TouchSet itself;
  itself.add(rewriter[entry]);
  TouchSet of_ancestors;
  std::set<int> ancestors;
  // A shard fills a tensor for each of its gathers, and those must not all be alive at once.
  bool may_share = true;
  for (Position place = own; place != order.begin() && own - place < window;) {
    const Entry& earlier = rewriter[*--place];
    if (earlier.node.fence) break;
    may_share = may_share && !is_gather(earlier.node);
    const bool indirect = of_ancestors.conflicts_with(earlier);
    const bool direct = itself.conflicts_with(earlier);
    if (!indirect && earlier.loop &&
        (direct || (may_share && gain_by_sharing(*earlier.loop, *rewriter[entry].loop))) &&
        (!keep_scopes || same_scope(earlier.node, rewriter[entry].node)) &&
        try_merge(rewriter, place, own, ancestors)) {
      order.erase(place);
      return true;
    }
    if (!indirect && !direct) continue;
    of_ancestors.add(earlier);
    ancestors.insert(*place);
    may_share = false;
  }
  return false;
}

// Merges loops over the same elements.
Program fuse_loops(Program program, const PassOptions& options) {
  Rewriter rewriter(std::move(program));
  std::vector<int> order;
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    order.push_back(entry);
    while (rewriter[entry].loop && merge_into(rewriter, order, entry, options.keep_scopes)) {
    }
  }
  return std::move(rewriter).finish(order);
}

const RegisterPass fuse_pass("fuse", fuse_loops);

}  // namespace
}  // namespace stepgraph
