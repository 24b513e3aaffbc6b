// Linear layers, embeddings and attention.

#include <algorithm>
#include <cstdint>
#include <numbers>
#include <optional>
#include <vector>

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <fmt/format.h>

#include "stepgraph/trainer/layers/layer.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"

namespace stepgraph::layers {
namespace {

using namespace types;

Key tie_key() {
  return key("tie", text(), "An earlier linear layer or embedding whose weight this one shares.");
}

// A size that the file gives, or else the tied weight's.
int64_t size_or_tied(Context& layer, const char* key, size_t tied_axis) {
  if (const Value* given = layer.options().find(key)) return given->integer;
  if (layer.options().find("tie") == nullptr) {
    layer.fail(fmt::format("the width is missing. Write `{}: 128`, or add `{}`.",
                           layer.options().text, key));
  }
  return layer.tied_shape()[tied_axis];
}

Layer build_linear(Context& layer) {
  Shape shape = layer.floats(1, limits::dimensions, "[rows, ..., features]");
  const int64_t out = size_or_tied(layer, "out", 0);
  layer.autocast_parameters();
  const at::Tensor& weight = layer.declare("weight", {out, shape.back()}, Role::weight);
  const at::Tensor& bias = layer.declare_if(layer["bias"].flag, "bias", {out}, Role::bias);
  shape.back() = out;
  return unary(
      {shape}, [&weight, &bias](const at::Tensor& x) { return at::linear(x, weight, bias); },
      [&weight, &bias] { initialise_affine(weight, bias); });
}

const Kind linear("linear", "nn.Linear over the last dimension.",
                  {key("out", size(), "The output's width."),
                   key("bias", boolean(), "Whether it adds a bias.", "true"), tie_key()},
                  "out", build_linear);

Key count_key() {
  return key("count", size(), "Entries in a table. By default the input's classes.");
}

int64_t table_entries(Context& layer) {
  const TensorType& input = layer.input();
  if (!input.classes) {
    layer.fail(
        fmt::format("an embedding takes whole numbers, but gets floating-point {}. Use "
                    "`linear`, or name another input with `from`.",
                    describe(input.shape)));
  }
  const bool stated =
      layer.options().find("count") != nullptr || layer.options().find("tie") != nullptr;
  const int64_t count = stated ? size_or_tied(layer, "count", 0) : *input.classes;
  if (count < *input.classes) {
    layer.fail(fmt::format("the table has {} entries, but its input has {} classes. Raise `count`.",
                           count, *input.classes),
               "count");
  }
  return count;
}

Layer build_embedding(Context& layer) {
  const int64_t count = table_entries(layer);
  const int64_t dim = size_or_tied(layer, "dim", 1);
  const at::Tensor& weight = layer.declare("weight", {count, dim}, Role::weight);
  Shape shape = layer.input().shape;
  shape.push_back(dim);
  return unary(
      {shape}, [&weight](const at::Tensor& ids) { return at::embedding(weight, ids); },
      [&weight] { weight.normal_(); });
}

const Kind embedding("embedding", "nn.Embedding: a vector for each whole number.",
                     {key("dim", size(), "The vectors' width."), count_key(), tie_key()}, "dim",
                     build_embedding);

Layer build_tables(Context& layer) {
  const int64_t count = table_entries(layer);
  const int64_t dim = layer["dim"].integer;
  const Shape& shape = layer.input().shape;
  if (shape.size() != 1) {
    layer.fail(
        fmt::format("this layer takes [rows, tables], but gets {}. Put a `reshape` before it.",
                    describe(shape)));
  }
  std::vector<const at::Tensor*> weights;
  weights.reserve(std::min(shape[0], limits::links));
  for (int64_t i = 0; i < shape[0]; ++i) {
    weights.push_back(&layer.declare(fmt::format("{}.weight", i), {count, dim}, Role::weight));
  }
  const auto forward = [weights](const Tensors& inputs, Pass& /*pass*/) {
    // One copy here saves a copy of each table's column in its backward.
    const at::Tensor ids = inputs[0].t().contiguous();
    const at::DeviceType device = ids.device().type();
    const bool cast = at::autocast::is_autocast_enabled(device);
    Tensors rows;
    rows.reserve(weights.size());
    for (const at::Tensor* weight : weights) {
      const at::Tensor row = at::embedding(*weight, ids.select(0, std::ssize(rows)));
      // As autocast does, leave float64 alone.
      const bool lower = cast && row.scalar_type() == at::kFloat;
      rows.push_back(lower ? row.to(at::autocast::get_autocast_dtype(device)) : row);
    }
    return rows;
  };
  return {TensorTypes(weights.size(), {{dim}}), forward, [weights] {
            for (const at::Tensor* weight : weights) weight->normal_();
          }};
}

const Kind tables("tables", "An embedding for each column. It gives one tensor for each.",
                  {required("dim", size(), "The vectors' width."), count_key()}, "dim",
                  build_tables);

Layer build_positions(Context& layer) {
  constexpr double deviation = 0.02;
  const Shape& shape = layer.floats(2, limits::dimensions, "[rows, positions, width]");
  const at::Tensor& table = layer.declare("", shape, Role::weight);
  return unary(
      {shape}, [&table](const at::Tensor& x) { return x + table; },
      [&table] { table.normal_(0, deviation); });
}

const Kind positions("positions", "Adds a learned vector for each position.", {}, "",
                     build_positions);

struct Heads {
  int64_t count = 0;
  bool causal = false;
  double dropout = 0;

  /// From [rows, positions, 3 * width] to [rows, positions, width].
  at::Tensor operator()(const at::Tensor& packed, const Pass& pass) const {
    Tensors parts = packed.chunk(3, -1);
    for (at::Tensor& part : parts) part = part.unflatten(-1, {count, -1}).transpose(1, 2);
    return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], std::nullopt,
                                            pass.dropout ? dropout : 0, causal)
        .transpose(1, 2)
        .flatten(2);
  }
};

Layer with_projections(Context& layer, const Heads& heads, const Shape& shape) {
  const int64_t width = shape[1];
  const bool biased = layer["bias"].flag;
  layer.autocast_parameters();
  const at::Tensor& in_weight = layer.declare("in_proj_weight", {3 * width, width}, Role::weight);
  const at::Tensor& in_bias = layer.declare_if(biased, "in_proj_bias", {3 * width}, Role::bias);
  const at::Tensor& out_weight = layer.declare("out_proj.weight", {width, width}, Role::weight);
  const at::Tensor& out_bias = layer.declare_if(biased, "out_proj.bias", {width}, Role::bias);
  const auto forward = [heads, &in_weight, &in_bias, &out_weight, &out_bias](const at::Tensor& x,
                                                                             const Pass& pass) {
    return at::linear(heads(at::linear(x, in_weight, in_bias), pass), out_weight, out_bias);
  };
  return unary({shape}, forward, [&in_weight, &in_bias, &out_weight, &out_bias] {
    initialise_affine(out_weight, out_bias);
    const double bound = std::numbers::sqrt3 * xavier_deviation(in_weight);
    in_weight.uniform_(-bound, bound);
    if (!in_bias.defined()) return;
    in_bias.zero_();
    out_bias.zero_();
  });
}

Layer build_attention(Context& layer) {
  const Shape& shape = layer.floats(2, 2, "[rows, positions, width]");
  const Heads heads{layer["heads"].integer, layer["causal"].flag, layer["dropout"].number};
  const bool project = layer["project"].flag;
  if (shape[1] % (project ? heads.count : 3 * heads.count) != 0) {
    layer.fail(fmt::format("the input {} does not split into {} heads{}. Change one of the two.",
                           describe(shape), heads.count, project ? "" : " each of q, k and v"),
               "heads");
  }
  layer.traits().dropout |= heads.dropout > 0;
  if (project) return with_projections(layer, heads, shape);
  if (layer.options().find("bias") != nullptr) {
    layer.fail("without `project` there is no bias. Remove the key.", "bias");
  }
  return unary({{shape[0], shape[1] / 3}}, heads);
}

const Kind attention(
    "attention", "Self-attention, with the parameters of nn.MultiheadAttention.",
    {required("heads", size(), "The number of heads."),
     key("causal", boolean(), "Whether a position sees only itself and earlier ones.", "false"),
     key("dropout", proper_fraction(), "Dropout on the attention weights.", "0"),
     key("bias", boolean(), "Whether the projections add biases.", "true"),
     key("project", boolean(),
         "With false it has no parameters, and takes q, k and v side by side.", "true")},
    "heads", build_attention);

}  // namespace
}  // namespace stepgraph::layers
