#include "stepgraph/graphs/plan/custom.h"

#include <algorithm>
#include <map>
#include <queue>

#include <fmt/format.h>

#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/scope.h"
#include "stepgraph/support/text.h"

namespace stepgraph {
namespace {

// Finds the nodes inside a scope without a walk over the whole program.
class ScopeIndex {
 public:
  explicit ScopeIndex(const Program& program) {
    for (int index = 0; index < std::ssize(program.nodes); ++index) {
      nodes_[program.nodes[index].scope].push_back(index);
    }
  }

  std::vector<int> inside(const std::string& name) const {
    std::vector<int> found;
    for (auto entry = nodes_.lower_bound(name);
         entry != nodes_.end() && entry->first.starts_with(name); ++entry) {
      if (!within_scope(entry->first, name)) continue;
      found.insert(found.end(), entry->second.begin(), entry->second.end());
    }
    return found;
  }

 private:
  std::map<std::string, std::vector<int>> nodes_;
};

std::vector<int> named_nodes(const Program& program, const ScopeIndex& scopes, std::string name,
                             const Location& where) {
  constexpr std::string_view suffix = ".backward";
  const bool backward = name.ends_with(suffix);
  if (backward) name.resize(name.size() - suffix.size());
  std::vector<int> nodes = scopes.inside(name);
  std::erase_if(nodes, [&](int node) { return program.nodes[node].backward != backward; });
  if (nodes.empty() && within_scope(name, own_calls::bucket_scope)) {
    const size_t buckets = scopes.inside(std::string(own_calls::bucket_scope)).size();
    if (buckets > 0) {
      throw InputError(where, fmt::format("there is no {}: the last is {}.{}. Name an earlier "
                                          "bucket, or make the buckets smaller.",
                                          name, own_calls::bucket_scope, buckets - 1));
    }
  }
  return nodes;
}

// Nodes as near to their present order as the edges allow. Those on or behind a cycle are missing.
std::vector<int> sorted_nodes(const Edges& before) {
  Edges after(before.size());
  std::vector<size_t> missing(before.size());
  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int node = 0; node < std::ssize(before); ++node) {
    for (const int earlier : before[node]) after[earlier].push_back(node);
    missing[node] = before[node].size();
    if (missing[node] == 0) ready.push(node);
  }
  std::vector<int> order;
  while (!ready.empty()) {
    order.push_back(ready.top());
    ready.pop();
    for (const int later : after[order.back()]) {
      if (--missing[later] == 0) ready.push(later);
    }
  }
  return order;
}

// The program alone has no cycle, so walking back among the unsorted nodes comes to a loop with an
// ordering on it.
[[noreturn]] void report_cycle(const Edges& before, const std::vector<int>& place,
                               const std::map<std::pair<int, int>, const Ordering*>& causes) {
  const auto unsorted = [&](int node) { return place[node] < 0; };
  const auto step_back = [&](int node) { return *std::ranges::find_if(before[node], unsorted); };
  int node = static_cast<int>(std::ranges::find(place, -1) - place.begin());
  for (std::vector<bool> seen(place.size()); !seen[node]; node = step_back(node)) seen[node] = true;
  while (!causes.contains({node, step_back(node)})) node = step_back(node);
  const Ordering& cause = *causes.at({node, step_back(node)});
  throw InputError(cause.where,
                   fmt::format("\"{0}\" after \"{1}\" makes a cycle, since \"{1}\" has to wait for "
                               "\"{0}\". Remove this entry, or turn it round.",
                               cause.later, cause.earlier));
}

}  // namespace

void apply_orderings(Program& program, Edges& before, const std::vector<Ordering>& orderings,
                     Schedule& schedule) {
  const ScopeIndex scopes(program);
  std::map<std::pair<int, int>, const Ordering*> causes;
  for (const Ordering& ordering : orderings) {
    const std::vector<int> later = named_nodes(program, scopes, ordering.later, ordering.where);
    const std::vector<int> earlier = named_nodes(program, scopes, ordering.earlier, ordering.where);
    if (later.empty() || earlier.empty()) {
      schedule.notes.push_back(
          fmt::format("\"{}\" after \"{}\" is unused: \"{}\" does no work here", ordering.later,
                      ordering.earlier, later.empty() ? ordering.later : ordering.earlier));
    }
    for (const int node : later) {
      for (const int other : earlier) {
        if (causes.try_emplace({node, other}, &ordering).second) before[node].push_back(other);
      }
    }
  }

  const std::vector<int> order = sorted_nodes(before);
  std::vector<int> place(before.size(), -1);
  for (int i = 0; i < std::ssize(order); ++i) place[order[i]] = i;
  if (order.size() < before.size()) report_cycle(before, place, causes);

  std::vector<Node> nodes;
  Edges edges;
  for (const int node : order) {
    nodes.push_back(std::move(program.nodes[node]));
    for (int& earlier : edges.emplace_back(std::move(before[node]))) earlier = place[earlier];
  }
  program.nodes = std::move(nodes);
  before = std::move(edges);
}

void apply_placements(const Program& program, const StreamOptions& options, Schedule& schedule) {
  if (std::ssize(options.streams) > stream_limit) {
    throw InputError(fmt::format("A topology may name at most {} streams.", stream_limit));
  }
  std::vector<std::string> names = mapped(schedule.streams, &NamedStream::name);
  for (const NamedStream& stream : options.streams) {
    const auto known = std::ranges::find(names, stream.name);
    if (known != names.end()) {
      schedule.streams[known - names.begin()] = stream;
    } else {
      schedule.streams.push_back(stream);
      names.push_back(stream.name);
    }
  }

  std::vector<Placement> placements = options.placements;
  std::ranges::stable_sort(placements, {}, [](const Placement& p) { return p.scope.size(); });
  const ScopeIndex scopes(program);
  for (const Placement& placement : placements) {
    const auto stream = std::ranges::find(names, placement.stream);
    if (stream == names.end()) {
      throw InputError(placement.where,
                       fmt::format("there is no stream \"{}\". {}", placement.stream,
                                   suggest(placement.stream, names)));
    }
    const std::vector<int> nodes = scopes.inside(placement.scope);
    if (nodes.empty()) {
      schedule.notes.push_back(fmt::format("\"{}\" does no work here, on \"{}\" or any stream",
                                           placement.scope, placement.stream));
    }
    for (const int node : nodes)
      schedule.stream_of[node] = static_cast<int>(stream - names.begin());
  }
}

}  // namespace stepgraph
