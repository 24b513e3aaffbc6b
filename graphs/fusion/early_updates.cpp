#include <algorithm>
#include <map>

#include "stepgraph/graphs/fusion/draft.h"
#include "stepgraph/graphs/fusion/fusion.h"
#include "stepgraph/graphs/passes/own_calls.h"

namespace stepgraph {
namespace {

using namespace fusion;
using own_calls::list_at;
using own_calls::Update;

constexpr int64_t most_parts = 16;
constexpr int64_t least_part_bytes = 1 << 20;
constexpr int64_t least_split_bytes = 4
                                      << 20;  // a smaller update takes little more than its launch

// The update of some of the parameters.
Node part_of(const Node& update, const std::vector<size_t>& chosen) {
  Node part{.op = update.op, .math = update.math, .scope = update.scope, .source = update.source};
  part.arguments.resize(update.arguments.size());
  part.arguments[Update::coefficients] = update.arguments[Update::coefficients];
  const size_t count = list_at(update, Update::parameters).size();
  for (const size_t place :
       {Update::parameters, Update::gradients, Update::moments, Update::copies}) {
    const Argument::List& all = list_at(update, place);
    const size_t each = all.size() / count;
    Argument::List some;
    for (const size_t i : chosen) {
      for (size_t m = 0; m < each; ++m) some.push_back(all[i * each + m]);
    }
    part.arguments[place] = {std::move(some)};
  }
  Argument::List rows;
  for (const size_t i : chosen) rows.push_back({static_cast<int64_t>(i)});
  part.arguments[Update::rows] = {std::move(rows)};
  return part;
}

// The last entry that has to come before `node`, which stands at `entry`, leaving one buffer aside.
int ready_after(const Draft& draft, const Node& node, int entry, int but) {
  int ready = -1;
  for_each_view(node.arguments, [&](const View& view) {
    if (view.buffer != but)
      ready = std::max(ready, draft.last_conflict({view, view.written}, entry));
  });
  return ready;
}

using Insertions = std::map<int, std::vector<Node>>;  // by the entry that they follow

// `floor` is the last entry that no update may pass. Returns whether it made parts.
bool split(const Draft& draft, int entry, int floor, Insertions& insertions) {
  const Node update = draft[entry].node;
  const int coefficients = own_calls::view_at(update, Update::coefficients).buffer;
  const int advance = *draft.users(coefficients).begin();
  if (draft.users(coefficients).size() != 2 || draft[advance].node.op != own_calls::advance_op)
    return false;
  floor = std::max({floor, 0, ready_after(draft, draft[advance].node, advance, -1)});

  const Argument::List& parameters = list_at(update, Update::parameters);
  std::multimap<int, size_t> by_readiness;
  int64_t total = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    by_readiness.emplace(
        std::max(floor, ready_after(draft, part_of(update, {i}), entry, coefficients)), i);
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
  if (parts.size() == 1 || total < least_split_bytes) return false;
  insertions[std::min(parts[0].first, advance)].push_back(draft[advance].node);
  for (const auto& [ready, chosen] : parts) insertions[ready].push_back(part_of(update, chosen));
  return true;
}

}  // namespace

Program update_early(Program program) {
  const auto is_collective = [](const Node& node) { return node.effect == Effect::collective; };
  if (std::ranges::any_of(program.nodes, is_collective)) return program;
  const Draft draft(program);
  Insertions insertions;
  std::set<int> replaced;
  int floor = -1;
  for (int entry = 0; entry < draft.size(); ++entry) {
    const Node& node = draft[entry].node;
    if (node.effect != Effect::none || node.fence) floor = entry;
    if (node.op != Update::op || node.arguments[Update::factor].get<View>() != nullptr ||
        node.arguments[Update::gates].get<View>() != nullptr ||
        !list_at(node, Update::rows).empty()) {
      continue;
    }
    if (split(draft, entry, floor, insertions)) {
      replaced.merge(std::set(draft.users(own_calls::view_at(node, Update::coefficients).buffer)));
    }
  }
  std::vector<Node> nodes;
  for (int entry = 0; entry < draft.size(); ++entry) {
    if (!replaced.contains(entry)) nodes.push_back(std::move(program.nodes[entry]));
    std::ranges::move(insertions[entry], std::back_inserter(nodes));
  }
  program.nodes = std::move(nodes);
  return program;
}

}  // namespace stepgraph
