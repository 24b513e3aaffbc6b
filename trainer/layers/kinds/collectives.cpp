// Layers that exchange a tensor between ranks. With one rank each hands its input on.

#include <cstdint>
#include <optional>

#include <ATen/core/Tensor.h>
#include <fmt/format.h>

#include "stepgraph/trainer/layers/layer.h"

namespace stepgraph::layers {
namespace {

using namespace types;

constexpr int64_t most_ranks = 1 << 20;

Key op_key() {
  return key("op", choice({"sum", "mean"}), "What it takes.", "sum");
}

Key root_key() {
  return key("root", integer(0, most_ranks), "A rank's number.", "0");
}

LayerCollective collective_of(const Context& layer, OperationKind kind) {
  LayerCollective call{kind};
  if (reduces(kind) && layer["op"].text == "mean") call.reduction = Reduction::average;
  if (has_root(kind)) call.root = static_cast<int>(layer["root"].integer);
  if (call.root >= layer.ranks()) {
    layer.fail(fmt::format("there is no rank {}. Run with --ranks {} or more, or lower `root`.",
                           call.root, call.root + 1),
               "root");
  }
  return call;
}

template <OperationKind kind>
Layer build(Context& layer) {
  std::optional<Location>& needs_same = layer.traits().needs_same_rows_on_all_ranks;
  if (!needs_same) needs_same = layer.options().where;
  Shape shape = layer.floats();
  int64_t dim = 0;
  if (!is_in_place(kind)) {
    dim = layer.axis(layer["dim"], shape.size()) + 1;
    int64_t& size = shape[dim - 1];
    if (kind != OperationKind::all_gather && size % layer.ranks() != 0) {
      layer.fail(fmt::format("{} ranks cannot share dimension {} of {} evenly. Make it a multiple.",
                             layer.ranks(), dim, describe(shape)));
    }
    if (kind == OperationKind::all_gather) size *= layer.ranks();
    if (kind == OperationKind::reduce_scatter) size /= layer.ranks();
  }
  return unary({shape},
               [call = collective_of(layer, kind), dim](const at::Tensor& x, const Pass& pass) {
                 if (!pass.options.collective) return x;
                 return pass.options.collective(x.transpose(0, dim), call).transpose(0, dim);
               });
}

const Kind all_reduce("all_reduce", "The sum or the mean of a tensor over all ranks.", {op_key()},
                      "op", build<OperationKind::all_reduce>);

const Kind reduce("reduce", "The sum or the mean over all ranks on the root, and zeros elsewhere.",
                  {root_key(), op_key()}, "root", build<OperationKind::reduce>);

const Kind broadcast("broadcast", "The root's tensor, on all ranks.", {root_key()}, "root",
                     build<OperationKind::broadcast>);

const Kind all_gather("all_gather", "All ranks' tensors, joined along a dimension.",
                      {dim_key("dim", "-1")}, "dim", build<OperationKind::all_gather>);

const Kind reduce_scatter("reduce_scatter",
                          "This rank's part of the sum or the mean over all ranks.",
                          {dim_key("dim", "-1"), op_key()}, "dim",
                          build<OperationKind::reduce_scatter>);

const Kind all_to_all("all_to_all", "Splits a dimension, and swaps part N with rank N.",
                      {dim_key("dim", "-1")}, "dim", build<OperationKind::all_to_all>);

}  // namespace
}  // namespace stepgraph::layers
