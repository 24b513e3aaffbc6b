// Layers that reshape one tensor, or join several.

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/support/text.h"
#include "stepgraph/trainer/layers/layer.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"

namespace stepgraph::layers {
namespace {

using namespace types;

Layer build_reshape(Context& layer) {
  const TensorType& input = layer.input();
  const int64_t elements = count_elements(input.shape);
  Shape shape = layer["shape"].integers();
  if (std::ranges::count(shape, 0) > 0 || std::ranges::count(shape, -1) > 1) {
    layer.fail("sizes must be 1 or more, but for one -1 that takes what is left.", "shape");
  }
  if (const auto free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    *free = elements / count_elements(shape);
  }
  if (count_elements(shape) != elements) {
    layer.fail(
        fmt::format("the input {} has {} numbers in a row, which do not make {}. Give the "
                    "shape of one row.",
                    describe(input.shape), elements, format_shape(layer["shape"].integers())),
        "shape");
  }
  Shape whole{-1};
  for (const int64_t size : shape) whole.push_back(size);
  return unary({shape, input.classes}, [whole](const at::Tensor& x) { return x.reshape(whole); });
}

const Kind reshape("reshape", "Gives each row another shape.",
                   {required("shape", list(integer(-1, limits::size), 0, limits::dimensions),
                             "The shape of one row. One size may be -1.")},
                   "shape", build_reshape);

Layer build_flatten(Context& layer) {
  TensorType type = layer.input();
  const int64_t start = layer.axis(layer["start"], type.shape.size());
  const int64_t end = layer.axis(layer["end"], type.shape.size());
  if (end < start) layer.fail("`end` comes before `start`. Swap them.", "end");
  type.shape[start] = count_elements(std::span(type.shape).subspan(start, end - start + 1));
  type.shape.erase(type.shape.begin() + start + 1, type.shape.begin() + end + 1);
  return unary(type, [start, end](const at::Tensor& x) { return x.flatten(start + 1, end + 1); });
}

const Kind flatten("flatten", "nn.Flatten.", {dim_key("start", "1"), dim_key("end", "-1")}, "start",
                   build_flatten);

Layer build_transpose(Context& layer) {
  TensorType type = layer.input();
  const int64_t a = layer.axis(layer["dims"].items[0], type.shape.size());
  const int64_t b = layer.axis(layer["dims"].items[1], type.shape.size());
  std::swap(type.shape[a], type.shape[b]);
  return unary(type, [a, b](const at::Tensor& x) { return x.transpose(a + 1, b + 1); });
}

const Kind transpose("transpose", "Swaps two dimensions.",
                     {key("dims", list(dim_type(), 2, 2), "The two dimensions.", "[1, 2]")}, "dims",
                     build_transpose);

TensorType without_axis(TensorType type, int64_t axis) {
  type.shape.erase(type.shape.begin() + axis);
  return type;
}

Layer build_select(Context& layer) {
  const TensorType& input = layer.input();
  const int64_t axis = layer.axis(layer["dim"], input.shape.size());
  const int64_t index = layer["index"].integer;
  if (index >= input.shape[axis] || index < -input.shape[axis]) {
    layer.fail(fmt::format("dimension {} of the input {} has no index {}. Use 0 to {}, or -1 for "
                           "the last.",
                           axis + 1, describe(input.shape), index, input.shape[axis] - 1),
               "index");
  }
  return unary(without_axis(input, axis),
               [axis, index](const at::Tensor& x) { return x.select(axis + 1, index); });
}

const Kind select("select", "Takes one index of a dimension.",
                  {required("index", integer(-limits::size, limits::size), "The index, from 0."),
                   dim_key("dim", "1")},
                  "index", build_select);

Layer build_squeeze(Context& layer) {
  const TensorType& input = layer.input();
  const int64_t axis = layer.axis(layer["dim"], input.shape.size());
  if (input.shape[axis] != 1) {
    layer.fail(fmt::format("dimension {} of the input {} is not of size 1. Name another `dim`.",
                           axis + 1, describe(input.shape)),
               "dim");
  }
  return unary(without_axis(input, axis),
               [axis](const at::Tensor& x) { return x.squeeze(axis + 1); });
}

const Kind squeeze("squeeze", "Removes a dimension of size 1.", {dim_key("dim", "-1")}, "dim",
                   build_squeeze);

const Kind mean("mean", "The mean over a dimension.", {dim_key("dim", "1")}, "dim",
                [](Context& layer) {
                  layer.require_floats();
                  const int64_t axis = layer.axis(layer["dim"], layer.input().shape.size());
                  return unary(without_axis(layer.input(), axis),
                               [axis](const at::Tensor& x) { return x.mean(axis + 1); });
                });

const Kind unsqueeze("unsqueeze", "Adds a dimension of size 1.", {dim_key("dim", "1")}, "dim",
                     [](Context& layer) {
                       TensorType type = layer.input();
                       const int64_t axis = layer.axis(layer["dim"], type.shape.size() + 1);
                       type.shape.insert(type.shape.begin() + axis, 1);
                       return unary(type,
                                    [axis](const at::Tensor& x) { return x.unsqueeze(axis + 1); });
                     });

// The inputs merged dimension by dimension. `merge(axis, size, other)` updates a size, or refuses.
template <typename Merge>
TensorType join_types(const Context& layer, const char* rule, Merge merge) {
  const TensorTypes& inputs = layer.inputs();
  if (inputs.size() < 2) {
    layer.fail("this layer joins two tensors or more. Name them, as in `from: [a, b]`.", "from");
  }
  TensorType joined = inputs[0];
  for (const TensorType& input : std::span(inputs).subspan(1)) {
    if (input.classes.has_value() != joined.classes.has_value()) layer.require_floats();
    joined.classes = std::max(joined.classes, input.classes);
    bool fits = input.shape.size() == joined.shape.size();
    for (int64_t axis = 0; fits && axis < std::ssize(input.shape); ++axis) {
      fits = merge(axis, joined.shape[axis], input.shape[axis]);
    }
    if (!fits) {
      layer.fail(fmt::format("cannot join {} and {}. Change them so that {}.",
                             describe(inputs[0].shape), describe(input.shape), rule),
                 "from");
    }
  }
  return joined;
}

Layer build_concat(Context& layer) {
  const int64_t along = layer.axis(layer["dim"], layer.inputs()[0].shape.size());
  const TensorType type = join_types(layer, "they differ only along `dim`",
                                     [&](int64_t axis, int64_t& size, int64_t other) {
                                       if (axis == along) size += other;
                                       return axis == along || size == other;
                                     });
  return {{type},
          [along](const Tensors& x, Pass& /*pass*/) { return Tensors{at::cat(x, along + 1)}; }};
}

const Kind concat("concat", "Joins tensors along a dimension.", {dim_key("dim", "1")}, "from",
                  build_concat);

Layer build_stack(Context& layer) {
  TensorType type =
      join_types(layer, "their shapes are equal",
                 [](int64_t /*axis*/, int64_t size, int64_t other) { return size == other; });
  const int64_t axis = layer.axis(layer["dim"], type.shape.size() + 1);
  type.shape.insert(type.shape.begin() + axis, std::ssize(layer.inputs()));
  return {{type},
          [axis](const Tensors& x, Pass& /*pass*/) { return Tensors{at::stack(x, axis + 1)}; }};
}

const Kind stack("stack", "Joins tensors along a new dimension.", {dim_key("dim", "1")}, "from",
                 build_stack);

Layer build_elementwise(Context& layer, bool multiply) {
  layer.require_floats();
  const TensorType type = join_types(layer, "each size is equal or 1",
                                     [](int64_t /*axis*/, int64_t& size, int64_t other) {
                                       if (size == 1) size = other;
                                       return size == other || other == 1;
                                     });
  return {{type}, [multiply](Tensors x, Pass& /*pass*/) {
            for (size_t i = 1; i < x.size(); ++i) x[0] = multiply ? x[0] * x[i] : x[0] + x[i];
            x.resize(1);
            return x;
          }};
}

const Kind add("add", "The sum of tensors.", {}, "from",
               [](Context& layer) { return build_elementwise(layer, false); });

const Kind mul("mul", "The elementwise product of tensors.", {}, "from",
               [](Context& layer) { return build_elementwise(layer, true); });

const Kind pairwise_dot("pairwise_dot", "The n * n dot products of n vectors.", {}, "",
                        [](Context& layer) {
                          const int64_t n = layer.floats(2, 2, "[rows, vectors, width]")[0];
                          return unary({{count_elements(Shape{n, n})}}, [](const at::Tensor& x) {
                            return at::bmm(x, x.transpose(1, 2)).flatten(1);
                          });
                        });

}  // namespace
}  // namespace stepgraph::layers
