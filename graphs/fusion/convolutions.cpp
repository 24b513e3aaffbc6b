#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using own_calls::list_at;
using own_calls::view_at;

// ATen adds the bias in a second kernel too, except to a depthwise convolution.
void split_forward(Node node, std::vector<Node>& nodes) {
  enum : uint8_t { bias = 2, groups = 8 };
  if (node.arguments[bias].get<View>() == nullptr || !node.results[0] ||
      *node.arguments[groups].get<int64_t>() != 1) {
    nodes.push_back(std::move(node));
    return;
  }
  View result = *node.results[0];
  result.written = true;
  View channels = view_at(node, bias);
  channels.sizes.resize(result.sizes.size() - 1, 1);
  channels.strides.resize(channels.sizes.size(), 1);
  Node sum = node;
  sum.op = "aten::add_.Tensor";
  sum.arguments = {{std::move(result)}, {std::move(channels)}, {int64_t{1}}};
  sum.results = {std::nullopt};
  node.arguments[bias] = {};
  node.fence = false;
  nodes.push_back(std::move(node));
  nodes.push_back(std::move(sum));
}

Node bias_gradient(const Node& node) {
  Argument::List others{{int64_t{0}}};
  for (int64_t i = 2; i < std::ssize(view_at(node, 0).sizes); ++i) others.push_back({i});
  Node sum = node;
  sum.op = "aten::sum.dim_IntList";
  sum.arguments = {node.arguments[0], {std::move(others)}, {false}, {}};
  sum.results = {node.results[2]};
  return sum;
}

void split_backward(const Node& node, std::vector<Node>& nodes) {
  const size_t mask = node.arguments.size() - 1;
  for (size_t wanted = 0; wanted < node.results.size(); ++wanted) {
    if (!node.results[wanted] || !*list_at(node, mask)[wanted].get<bool>()) continue;
    if (wanted == 2) {
      nodes.push_back(bias_gradient(node));
      continue;
    }
    Node& part = nodes.emplace_back(node);
    part.arguments[mask] = {Argument::List{{wanted == 0}, {wanted == 1}, {false}}};
    part.results = {std::nullopt, std::nullopt, std::nullopt};
    part.results[wanted] = node.results[wanted];
  }
}

// Gives a convolution's bias, and each of its gradients, a call of its own.
Program split_convolutions(Program program) {
  for (Node& node : std::exchange(program.nodes, {})) {
    if (node.op == "aten::convolution") {
      split_forward(std::move(node), program.nodes);
    } else if (node.op == "aten::convolution_backward" && view_at(node, 1).numel() > 0) {
      split_backward(node, program.nodes);
    } else {
      program.nodes.push_back(std::move(node));
    }
  }
  return program;
}

const RegisterPass split_convolutions_pass("split-convolutions", split_convolutions);

}  // namespace
}  // namespace stepgraph
