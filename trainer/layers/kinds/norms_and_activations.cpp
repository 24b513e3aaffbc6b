// Layers that keep their input's shape: norms, activations and dropout.

#include <cstdint>
#include <optional>
#include <string>

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include "stepgraph/support/error.h"
#include "stepgraph/trainer/layers/layer.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"

namespace stepgraph::layers {
namespace {

using namespace types;

Key eps_key() {
  return key("eps", positive(), "Added to the variance.", "1e-5");
}

Key affine_key() {
  return key("affine", boolean(), "Whether it has parameters.", "true");
}

void fill(const at::Tensor& tensor, int value) {
  if (tensor.defined()) tensor.fill_(value);
}

const Shape& features(const Context& layer) {
  return layer.floats(1, limits::dimensions, "[rows, ..., features]");
}

Layer build_layer_norm(Context& layer) {
  const int64_t width = features(layer).back();
  const bool affine = layer["affine"].flag;
  const at::Tensor& weight = layer.declare_if(affine, "weight", {width}, Role::weight);
  const at::Tensor& bias =
      layer.declare_if(affine && layer["bias"].flag, "bias", {width}, Role::bias);
  const auto forward = [&weight, &bias, width, eps = layer["eps"].number](const at::Tensor& x) {
    return at::layer_norm(x, {width}, weight, bias, eps);
  };
  return unary(layer.input(), forward, [&weight, &bias] {
    fill(weight, 1);
    fill(bias, 0);
  });
}

const Kind layer_norm("layer_norm", "nn.LayerNorm over the last dimension.",
                      {eps_key(), affine_key(),
                       key("bias", boolean(), "Whether it adds a bias.", "true")},
                      "", build_layer_norm);

Layer build_rms_norm(Context& layer) {
  const int64_t width = features(layer).back();
  const at::Tensor& weight =
      layer.declare_if(layer["affine"].flag, "weight", {width}, Role::weight);
  std::optional<double> eps;
  if (const Value* given = layer.options().find("eps")) eps = given->number;
  const auto forward = [&weight, width, eps](const at::Tensor& x) {
    return at::rms_norm(x, {width}, weight.defined() ? std::optional(weight) : std::nullopt, eps);
  };
  return unary(layer.input(), forward, [&weight] { fill(weight, 1); });
}

const Kind rms_norm("rms_norm", "nn.RMSNorm over the last dimension.",
                    {key("eps", positive(), "Added to the mean square. By default PyTorch's."),
                     affine_key()},
                    "", build_rms_norm);

Layer build_batch_norm(Context& layer) {
  const int64_t channels = layer.floats(1, 4, "[rows, channels, ...]")[0];
  const bool affine = layer["affine"].flag;
  const at::Tensor& weight = layer.declare_if(affine, "weight", {channels}, Role::weight);
  const at::Tensor& bias = layer.declare_if(affine, "bias", {channels}, Role::bias);
  const at::Tensor& mean = layer.declare("running_mean", {channels}, Role::buffer);
  const at::Tensor& variance = layer.declare("running_var", {channels}, Role::buffer);
  const at::Tensor& batches = layer.declare("num_batches_tracked", {}, Role::counter);
  layer.traits().batch_norm = true;
  // On one number for each channel, ATen would make the running variance NaN.
  std::optional<Location>& needs_two = layer.traits().needs_two_rows_in_training;
  if (!needs_two && c10::multiply_integers(layer.floats()) == channels) {
    needs_two = layer.options().where;
  }

  const auto forward = [&weight, &bias, &mean, &variance, &batches,
                        momentum = layer["momentum"].number,
                        eps = layer["eps"].number](const at::Tensor& x, const Pass& pass) {
    if (pass.training) batches.add_(1);
    return at::batch_norm(x, weight, bias, mean, variance, pass.training, momentum, eps,
                          at::globalContext().userEnabledCuDNN());
  };
  return unary(layer.input(), forward, [&weight, &bias, &mean, &variance, &batches] {
    for (const at::Tensor& tensor : {weight, variance}) fill(tensor, 1);
    for (const at::Tensor& tensor : {bias, mean, batches}) fill(tensor, 0);
  });
}

const Kind batch_norm("batch_norm", "nn.BatchNorm1d, 2d or 3d, over dimension 1.",
                      {eps_key(), affine_key(),
                       key("momentum", fraction(), "How fast the running statistics move.", "0.1")},
                      "", build_batch_norm);

const Kind dropout("dropout", "nn.Dropout.",
                   {key("p", proper_fraction(), "The share that it zeroes.", "0.5")}, "p",
                   [](Context& layer) {
                     const double p = layer["p"].number;
                     layer.traits().dropout |= p > 0;
                     return unary({layer.floats()}, [p](const at::Tensor& x, const Pass& pass) {
                       return at::dropout(x, p, pass.dropout);
                     });
                   });

enum class Curve : uint8_t { smooth, kinked };

Kind activation(const std::string& name, const std::string& help,
                at::Tensor (*function)(const at::Tensor&), Curve curve = Curve::smooth) {
  return {name, help, {}, "", [function, curve](Context& layer) {
            layer.traits().kinks |= curve == Curve::kinked;
            return unary({layer.floats()}, function);
          }};
}

const Kind relu = activation("relu", "nn.ReLU.", at::relu, Curve::kinked);
const Kind silu = activation("silu", "nn.SiLU.", at::silu);
const Kind mish = activation("mish", "nn.Mish.", at::mish);
const Kind sigmoid = activation("sigmoid", "nn.Sigmoid.", at::sigmoid);
const Kind tanh = activation("tanh", "nn.Tanh.", at::tanh);
const Kind elu = activation("elu", "nn.ELU.", [](const at::Tensor& x) { return at::elu(x); });
const Kind softplus =
    activation("softplus", "nn.Softplus.", [](const at::Tensor& x) { return at::softplus(x); });

const Kind leaky_relu("leaky_relu", "nn.LeakyReLU.",
                      {key("slope", fraction(), "The slope below 0.", "0.01")}, "slope",
                      [](Context& layer) {
                        layer.traits().kinks = true;
                        const double slope = layer["slope"].number;
                        return unary({layer.floats()}, [slope](const at::Tensor& x) {
                          return at::leaky_relu(x, slope);
                        });
                      });

const Kind gelu("gelu", "nn.GELU.",
                {key("approximate", choice({"none", "tanh"}), "Exact, or by tanh.", "none")},
                "approximate", [](Context& layer) {
                  const std::string form = layer["approximate"].text;
                  return unary({layer.floats()},
                               [form](const at::Tensor& x) { return at::gelu(x, form); });
                });

Layer build_softmax(Context& layer, bool logarithm) {
  const int64_t dim = layer.axis(layer["dim"], layer.floats().size()) + 1;
  return unary(layer.input(), [dim, logarithm](const at::Tensor& x) {
    return logarithm ? x.log_softmax(dim) : x.softmax(dim);
  });
}

const Kind softmax("softmax", "nn.Softmax.", {dim_key("dim", "-1")}, "dim",
                   [](Context& layer) { return build_softmax(layer, false); });

const Kind log_softmax("log_softmax", "nn.LogSoftmax.", {dim_key("dim", "-1")}, "dim",
                       [](Context& layer) { return build_softmax(layer, true); });

}  // namespace
}  // namespace stepgraph::layers
