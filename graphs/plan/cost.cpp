#include "stepgraph/graphs/plan/cost.h"

#include <algorithm>

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/loops/product.h"
#include "stepgraph/graphs/program/operators.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

constexpr double launch_microseconds = 2;
constexpr double bytes_per_microsecond = 3e6;
constexpr double link_bytes_per_microsecond = 1e5;
constexpr double half_operations_per_microsecond = 5e8;

// It has its result first, and then its factors.
bool is_own_matmul(const Node& node) {
  return node.op == own_calls::Matmul::op || node.op == own_calls::Matmul::adding_op ||
         node.op == own_calls::ScaledMatmul::op;
}

bool is_own_convolution(const Node& node) {
  return node.op == own_calls::Convolution::op || node.op == own_calls::Convolution::cudnn_op;
}

double operations(const Node& node, const std::vector<const View*>& views) {
  const auto numel = [](const View* view) { return static_cast<double>(view->numel()); };
  // An `out=` overload has its tensors in another order.
  const auto is = [&](Trait trait) {
    return has_trait(node.op, trait) && std::ranges::none_of(views, &View::written);
  };
  if (is_own_matmul(node)) return 2 * numel(views[0]) * static_cast<double>(views[1]->sizes.back());
  if (is(Trait::matmul)) {
    if (views.size() < 2 || views.back()->sizes.empty()) return 0;
    return 2 * numel(views[views.size() - 2]) * static_cast<double>(views.back()->sizes.back());
  }
  // A convolution does one multiplication for each output element and each weight of its filter.
  const auto convolution = [&](const View* output, const View* weight) {
    if (weight->numel() == 0) return 0.0;
    return 2 * numel(output) * numel(weight) / static_cast<double>(weight->sizes[0]);
  };
  if (is_own_convolution(node)) return convolution(views[2], views[1]);
  if (is(Trait::convolution) && node.results[0]) return convolution(&*node.results[0], views[1]);
  if (is(Trait::convolution_backward)) {
    return ((node.results[0] ? 1 : 0) + (node.results[1] ? 1 : 0)) *
           convolution(views[0], views[2]);
  }
  if ((is(Trait::fused_attention) || node.op == own_calls::Attention::op) &&
      views[0]->sizes.size() == 4) {
    return (node.backward ? 10 : 4) * numel(views[0]) * static_cast<double>(views[0]->sizes[2]);
  }
  return 0;
}

}  // namespace

Cost cost_of(const Node& node) {
  using namespace own_calls;
  constexpr std::array overwriting{loops::loops_op, Matmul::op,      ScaledMatmul::op,
                                   Quantize::op,    Convolution::op, Convolution::cudnn_op,
                                   MaxPool::op,     Sort::op,        Attention::op};
  const bool only_writes = std::ranges::count(overwriting, node.op) > 0;
  std::vector<const View*> views;
  Cost cost;
  const auto count = [&](const View& view) {
    const int64_t passes = view.written && !only_writes ? 2 : 1;
    cost.bytes += static_cast<double>(passes * distinct_elements(view) * size_of(view.dtype));
  };
  for_each_view(node.arguments, [&](const View& view) { views.push_back(&view); });
  if (node.op != loops::loops_op) {
    for (const View* view : views) count(*view);
  }
  for (const loops::Loop& loop : loops::loops_of(node)) {
    loop.for_each_access([&](const loops::Instruction& access) {
      const bool by_index = access.op == loops::Op::gather || access.op == loops::Op::scatter_add;
      count(by_index ? contiguous_view(0, access.type, {loop.elements}) : access.view);
    });
    if (loop.matmul() == nullptr) continue;
    cost.operations += loops::Product(loop).operations();
    cost.type = loop.left().type;
  }
  for (const auto& result : node.results) {
    if (result) count(*result);
  }
  if (node.op == own_calls::UpdateRows::op || node.op == own_calls::UpdateRows::zero_op) {
    cost.bytes *= *node.arguments.back().get<double>();
  }
  if (views.empty() || cost.operations > 0) return cost;
  const View* typed = views[is_own_matmul(node) ? 1 : 0];
  return {cost.bytes, operations(node, views), typed->dtype};
}

bool is_background(const Node& node) {
  using own_calls::UpdateRows;
  return node.op == UpdateRows::op && own_calls::list_at(node, UpdateRows::gradients).empty();
}

double estimate_microseconds(const Node& node) {
  const Cost cost = cost_of(node);
  if (node.effect == Effect::collective) {
    return 5 * launch_microseconds + cost.bytes / link_bytes_per_microsecond;
  }
  const double rate = 2 * half_operations_per_microsecond / static_cast<double>(size_of(cost.type));
  return launch_microseconds + std::max(cost.bytes / bytes_per_microsecond, cost.operations / rate);
}

}  // namespace stepgraph
