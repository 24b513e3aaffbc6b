// A fused or capturable optimizer of torch's counts its steps on the GPU, and the step gathers
// those counts just before the update. They come first here, so that parts of the update can run
// early.
#include <algorithm>

#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace fusion;

bool only_gathers_counts(const Rewriter& rewriter, int entry) {
  const std::optional<Loop>& loop = rewriter[entry].loop;
  return loop && loop->values.size() <= 2 && loop->effects.size() == 1 &&
         loop->effects[0].op == Op::store && rewriter.is_private(loop->effects[0].view.buffer);
}

// All that has to come before an entry. Nothing unless those are such copies.
std::set<int> copies_before(const Rewriter& rewriter, int advance) {
  std::set<int> found;
  for (std::vector<int> waiting{advance}; !waiting.empty();) {
    const int entry = waiting.back();
    waiting.pop_back();
    for (const Touch& touch : rewriter[entry].touches) {
      for (const int earlier : rewriter.conflicts(touch, -1, entry)) {
        if (!only_gathers_counts(rewriter, earlier)) return {};
        if (found.insert(earlier).second) waiting.push_back(earlier);
      }
    }
  }
  return found;
}

Program gather_counts_first(Program program) {
  if (std::ranges::any_of(program.nodes, &Node::fence)) return program;
  Rewriter rewriter(std::move(program));
  std::set<int> first;
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    if (rewriter[entry].node.op == own_calls::advance_op)
      first.merge(copies_before(rewriter, entry));
  }
  std::vector<int> order = index_range(0, rewriter.size());
  std::ranges::stable_partition(order, [&](int entry) { return first.contains(entry); });
  return std::move(rewriter).finish(order);
}

const RegisterPass early_counts_pass("early-counts", gather_counts_first);

}  // namespace
}  // namespace stepgraph
