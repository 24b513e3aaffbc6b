#include <algorithm>
#include <map>

#include "stepgraph/graphs/fusion/update_parts.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace fusion;
using own_calls::list_at;
using own_calls::Update;

constexpr int64_t most_parts = 16;
constexpr int64_t least_part_bytes = 1 << 20;
// A smaller update takes little more than its launch.
constexpr int64_t least_split_bytes = 4 << 20;

// `floor` is the last entry that no update may pass.
void split(const Rewriter& rewriter, int entry, int floor, Splice& splice) {
  const Node update = rewriter[entry].node;
  const int coefficients = own_calls::view_at(update, Update::coefficients).buffer;
  const int advance = advance_of(rewriter, update);
  if (rewriter[advance].node.op != own_calls::advance_op) return;
  const bool moves_advance = rewriter.users(coefficients).size() == 2;
  floor = std::max(
      {floor, 0,
       moves_advance ? ready_after(rewriter, rewriter[advance].node, advance, -1) : advance});

  const Argument::List& parameters = list_at(update, Update::parameters);
  std::multimap<int, size_t> by_readiness;
  int64_t total = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    by_readiness.emplace(
        std::max(floor, ready_after(rewriter, part_of(update, {i}), entry, coefficients)), i);
    total += parameters[i].get<View>()->bytes();
  }
  std::vector<std::pair<int, std::vector<size_t>>> parts(1);
  int64_t bytes = 0;
  for (const auto& [ready, i] : by_readiness) {
    if (bytes >= std::max(total / most_parts, least_part_bytes) && ready > parts.back().first) {
      parts.emplace_back();
      bytes = 0;
    }
    parts.back().first = ready;
    parts.back().second.push_back(i);
    bytes += parameters[i].get<View>()->bytes();
  }
  if (parts.size() == 1 || total < least_split_bytes) return;
  if (moves_advance) {
    splice.replaced.insert(advance);
    splice.insertions[std::min(parts[0].first, advance)].push_back(rewriter[advance].node);
  }
  splice.replaced.insert(entry);
  for (const auto& [ready, some] : parts) splice.insertions[ready].push_back(part_of(update, some));
}

// Splits an update that nothing can call off, and moves each part up to its gradients.
Program update_early(Program program) {
  if (has_collectives(program) || std::ranges::none_of(program.nodes, is_unconditional_update))
    return program;
  const Rewriter rewriter(program);
  Splice splice;
  int floor = -1;
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    const Node& node = rewriter[entry].node;
    if (node.effect != Effect::none || node.fence) floor = entry;
    if (is_unconditional_update(node)) split(rewriter, entry, floor, splice);
  }
  return spliced(std::move(program), std::move(splice));
}

const RegisterPass early_updates_pass("early-updates", update_early);

}  // namespace
}  // namespace stepgraph
