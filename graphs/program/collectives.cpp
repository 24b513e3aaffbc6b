#include "stepgraph/graphs/program/collectives.h"

#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using own_calls::AllReduce;

// The bytes that it writes beyond those that it only reads. 0 for one that works in place.
int64_t growth_of(const Node& node) {
  if (node.effect != Effect::collective || node.op == AllReduce::op ||
      node.op == AllReduce::sharded_op)
    return 0;
  int64_t read = 0;
  int64_t written = 0;
  for_each_view(node.arguments,
                [&](const View& view) { (view.written ? written : read) += view.bytes(); });
  return read > 0 && written > 0 ? written - read : 0;
}

}  // namespace

std::optional<CommunicatorKey> communicator_of(const Node& node) {
  if (node.effect != Effect::collective || node.op == own_calls::Gate::op) return std::nullopt;
  // In each of the operators it is the first plain number.
  for (const Argument& argument : node.arguments) {
    if (const auto* number = argument.get<int64_t>())
      return CommunicatorKey(node.op == own_calls::stock_collective_op, *number);
  }
  return std::nullopt;
}

bool is_gather(const Node& node) {
  return growth_of(node) > 0;
}

bool is_scatter(const Node& node) {
  return node.op == AllReduce::sharded_op || growth_of(node) < 0;
}

}  // namespace stepgraph
