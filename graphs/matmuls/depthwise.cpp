// Gives depthwise convolutions and their gradients to generated kernels, where those are faster.
#include "stepgraph/graphs/loops/depthwise.h"

#include <algorithm>

#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using own_calls::Depthwise;
using own_calls::list_at;
using own_calls::view_at;

// Of backward it takes only what `split-convolutions` has made: one gradient to a call.
std::optional<Node> as_depthwise(const Node& node) {
  const bool is_backward = node.op == "aten::convolution_backward";
  const auto is_set = [](const std::optional<View>& result) { return result.has_value(); };
  if ((!is_backward && node.op != "aten::convolution") || node.fence ||
      std::ranges::count_if(node.results, is_set) != 1 || (is_backward && node.results[2]))
    return std::nullopt;
  enum : uint8_t { input, weight, bias, stride, padding, dilation, transposed, groups = 8 };
  const size_t first = is_backward ? 1 : 0;
  const auto argument = [&](size_t place) -> auto& { return node.arguments[first + place]; };
  const auto pair = [&](size_t place) {
    const Argument::List& given = list_at(node, first + place);
    return Argument{Argument::List{given.front(), given.back()}};
  };
  const std::vector<int64_t>& filter = view_at(node, first + weight).sizes;
  const View* shift = argument(bias).get<View>();
  const auto is_one = [](const Argument& step) { return *step.get<int64_t>() == 1; };
  if (filter.size() != 4 || filter[1] != 1 || filter[0] != *argument(groups).get<int64_t>() ||
      *argument(transposed).get<bool>() || (shift != nullptr && shift->strides[0] != 1) ||
      !std::ranges::all_of(list_at(node, first + dilation), is_one))
    return std::nullopt;

  const auto result = std::ranges::find_if(node.results, is_set);
  const int64_t wanted = is_backward ? result - node.results.begin() : int64_t{Depthwise::output};
  Node call = node;
  call.op = Depthwise::op;
  call.arguments = {argument(input),   argument(weight),
                    node.arguments[0], shift != nullptr ? argument(bias) : Argument(),
                    pair(stride),      pair(padding),
                    {wanted}};
  View written = **result;
  written.written = true;
  call.arguments[wanted] = {std::move(written)};
  call.results.clear();
  call.take_in(node);
  return loops::DepthwiseCall::of(call).is_supported() ? std::optional(call) : std::nullopt;
}

Program generate_depthwise(Program program, const PassOptions& options) {
  std::vector<Choice> choices;
  for (int entry = 0; entry < std::ssize(program.nodes); ++entry) {
    if (const std::optional<Node> call = as_depthwise(program.nodes[entry]))
      choices.push_back({.entries = {entry}, .candidates = {{{entry}, *call}}});
  }
  if (choices.empty()) return program;
  return settle(Rewriter(std::move(program)), choices, options.target);
}

const RegisterPass depthwise_pass("depthwise", generate_depthwise);

}  // namespace
}  // namespace stepgraph
