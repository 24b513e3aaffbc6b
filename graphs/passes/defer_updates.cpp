#include <algorithm>
#include <iterator>
#include <set>

#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using own_calls::Gate;

// A collective that is no part of an update.
bool is_exchange(const Node& node) {
  return node.effect == Effect::collective && node.op != Gate::op &&
         !(node.op == own_calls::all_gather_op && node.scope.ends_with(own_calls::optimizer_scope));
}

// Marks the gates before `end`, and all before `end` that has to follow them.
std::vector<bool> followers_of_gates(const Program& program, size_t end) {
  std::vector<bool> follows(program.nodes.size());
  std::set<int> touched;
  std::set<int> written;
  std::set<Effect> effects;
  for (size_t index = 0; index < end; ++index) {
    const Node& node = program.nodes[index];
    const std::vector<Access> all = accesses(node);
    follows[index] = node.op == Gate::op || effects.contains(node.effect) ||
                     std::ranges::any_of(all, [&](const Access& access) {
                       return (access.writes ? touched : written).contains(access.buffer);
                     });
    if (!follows[index]) continue;
    if (node.effect != Effect::none && node.effect != Effect::collective)
      effects.insert(node.effect);
    for (const Access& access : all) {
      touched.insert(access.buffer);
      if (access.writes) written.insert(access.buffer);
    }
  }
  return follows;
}

// The last gate names the most communicators, since a step only adds to them.
void merge_gates(std::vector<Node>& nodes) {
  const auto is_gate = [](const Node& node) { return node.op == Gate::op; };
  const auto first = std::ranges::find_if(nodes, is_gate);
  if (first == nodes.end()) return;
  first->arguments = std::find_if(nodes.rbegin(), nodes.rend(), is_gate)->arguments;
  nodes.erase(std::remove_if(std::next(first), nodes.end(), is_gate), nodes.end());
}

// Moves the updates behind the step's last collective, under one gate, unless a collective needs
// what they write.
Program defer_updates(Program program) {
  std::vector<Node>& nodes = program.nodes;
  const auto end =
      static_cast<size_t>(nodes.rend() - std::find_if(nodes.rbegin(), nodes.rend(), is_exchange));
  const std::vector<bool> follows = followers_of_gates(program, end);
  for (size_t index = 0; index < end; ++index) {
    if (follows[index] && is_exchange(nodes[index])) return program;
  }
  std::vector<Node> ordered;
  for (const bool late : {false, true}) {
    for (size_t index = 0; index < nodes.size(); ++index) {
      if ((index >= end || follows[index]) == late) ordered.push_back(std::move(nodes[index]));
    }
  }
  nodes = std::move(ordered);
  merge_gates(nodes);
  return program;
}

const RegisterPass defer_updates_pass("defer-updates", defer_updates);

}  // namespace
}  // namespace stepgraph
