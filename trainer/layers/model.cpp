#include "stepgraph/trainer/layers/model.h"

#include <numeric>
#include <utility>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/scope.h"
#include "stepgraph/trainer/layers/builder.h"
#include "stepgraph/trainer/layers/layer.h"
#include "stepgraph/trainer/layers/weights.h"

namespace stepgraph {
namespace {

using layers::describe;
using layers::Network;
using layers::Shape;
using layers::Weight;
using LossKind = LossSpec::Kind;

Shape with_last(Shape shape, int64_t size) {
  shape.push_back(size);
  return shape;
}

int64_t check_classes(const StepFile& file, const Shape& output, const Field& target) {
  const Location& where = file.loss->where;
  if (!target.classes) {
    throw InputError(where,
                     "cross_entropy needs whole numbers as its target. Give the target "
                     "`classes`, or use squared_error.");
  }
  if (output.empty() || output != with_last(target.shape, output.back())) {
    throw InputError(where, fmt::format("the model gives {}, but for the target {} cross_entropy "
                                        "needs {}, with the classes last. Change the last layers.",
                                        describe(output), describe(target.shape),
                                        describe(with_last(target.shape, *target.classes))));
  }
  if (file.data.format != DataSpec::Format::csv && output.back() < *target.classes) {
    throw InputError(where, fmt::format("the model gives {}, but the target has {} classes. Widen "
                                        "the last layer to give {}.",
                                        describe(output), *target.classes,
                                        describe(with_last(target.shape, *target.classes))));
  }
  const int64_t weights = std::ssize(file.loss->class_weights);
  if (!file.loss->balanced && weights > 0 && weights != output.back()) {
    throw InputError(
        where,
        fmt::format("`class_weights` has {} numbers, and the model {} outputs. Give one for each.",
                    weights, output.back()));
  }
  return output.back();
}

void check_elementwise(const StepFile& file, const Shape& output, const Field& target) {
  if (target.classes) {
    throw InputError(file.loss->where,
                     "this loss needs floating-point numbers as its target, but "
                     "gets classes. Use cross_entropy, or another target.");
  }
  if (output != target.shape && output != with_last(target.shape, 1) &&
      with_last(output, 1) != target.shape) {
    throw InputError(file.loss->where,
                     fmt::format("the model gives {}, but the target is {}. Change the last layer "
                                 "so that they agree.",
                                 describe(output), describe(target.shape)));
  }
}

ModelSummary build_network(const StepFile& file, const BatchLayout& layout, int ranks,
                           Network& network) {
  ModelSummary summary = layers::Builder(file, layout, ranks, network).build();
  const layers::TensorType& output = network.body.outputs[0];
  if (!file.loss) return summary;
  if (!layout.target) {
    throw InputError(file.loss->where, "the loss needs a target. Add `target` to `data`.");
  }
  if (output.classes) {
    throw InputError(file.loss->where,
                     "the model gives whole numbers, which no loss takes. Add "
                     "an `embedding`.");
  }
  if (file.optimizer && summary.trainable > 0 && !output.trainable) {
    throw InputError(file.optimizer->where,
                     "the loss depends on no weight that is not frozen, so there is nothing to "
                     "train. Check `from` and `frozen` in the model, or remove the optimizer.");
  }
  if (file.loss->kind == LossKind::cross_entropy) {
    summary.classes = check_classes(file, output.shape, *layout.target);
  } else {
    check_elementwise(file, output.shape, *layout.target);
  }
  if (file.optimizer) network.groups = network.weights.groups(*file.optimizer);
  return summary;
}

// One number a row may come with a last dimension of 1 or without.
at::Tensor shaped_like(const at::Tensor& output, const at::Tensor& target) {
  if (output.dim() == target.dim()) return output;
  return output.dim() > target.dim() ? output.squeeze(-1) : output.unsqueeze(-1);
}

template <typename Keep>
std::vector<NamedTensor> list(const Network& network, Keep keep) {
  std::vector<NamedTensor> tensors;
  for (const Weight& weight : network.weights.all()) {
    if (keep(weight)) tensors.push_back({weight.name, weight.tensor});
  }
  return tensors;
}

}  // namespace

ModelSummary check_model(const StepFile& file, const BatchLayout& layout, int ranks) {
  Network network;
  return build_network(file, layout, ranks, network);
}

Model::Model(const StepFile& file, const BatchLayout& layout, ModelOptions options)
    : options_(std::move(options)),
      inputs_(layout.inputs.size()),
      loss_(file.loss),
      optimizer_(file.optimizer),
      network_(std::make_unique<Network>()),
      summary_(build_network(file, layout, options_.ranks, *network_)) {
  std::iota(inputs_.begin(), inputs_.end(), 0);
  network_->weights.allocate(options_, file.channels_last);
  if (loss_ && loss_->pos_weight)
    pos_weight_ = at::full({}, *loss_->pos_weight, at::device(options_.device).dtype(at::kFloat));
  if (!loss_ || loss_->class_weights.empty()) return;
  class_weights_ = at::ones({*summary_.classes}, at::device(options_.device).dtype(at::kFloat));
  set_class_weights(loss_->class_weights);
}

void Model::set_class_weights(const std::vector<double>& weights) const {
  const int64_t count = std::min(std::ssize(weights), class_weights_.numel());
  class_weights_.fill_(1)
      .slice(0, 0, count)
      .copy_(at::tensor(weights, at::kDouble).slice(0, 0, count));
}

Model::~Model() = default;
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;

at::Tensor Model::forward(std::span<const at::Tensor> inputs, bool training) const {
  if (inputs.size() != inputs_.size()) {
    throw Error(fmt::format("the model takes {} inputs, but got {}. Leave the target out.",
                            inputs_.size(), inputs.size()));
  }
  layers::Pass pass{options_, training, training && dropout_};
  pass.kept.resize(network_->kept_values);
  for (size_t i = 0; i < inputs.size(); ++i) pass.kept[inputs_[i]] = {inputs[i]};
  return network_->body.forward({inputs.begin(), inputs.end()}, pass)[0];
}

void Model::reorder_inputs(const StepFile& file, const BatchLayout& layout,
                           const std::vector<size_t>& order) {
  summary_ = check_model(file, layout, options_.ranks);
  const std::vector<size_t> before = inputs_;
  for (size_t i = 0; i < order.size(); ++i) inputs_[i] = before[order[i]];
}

at::Tensor Model::loss(const at::Tensor& output, const at::Tensor& target) const {
  if (!loss_) throw Error("this step has no loss. Add `loss` to its step file.");
  const Scope scope("loss");
  if (loss_->kind == LossKind::cross_entropy) {
    constexpr int64_t no_ignored_label = -100;
    const at::Tensor logits = output.flatten(0, -2);
    // A mean over rows, and not over their weights, adds up across ranks and micro-batches.
    if (class_weights_.defined()) {
      return at::cross_entropy_loss(logits, target.flatten(), class_weights_, at::Reduction::Sum,
                                    no_ignored_label, loss_->label_smoothing) /
             logits.size(0);
    }
    return at::cross_entropy_loss(logits, target.flatten(), {}, at::Reduction::Mean,
                                  no_ignored_label, loss_->label_smoothing);
  }
  if (loss_->kind == LossKind::binary_cross_entropy) {
    return at::binary_cross_entropy_with_logits(shaped_like(output, target), target, {},
                                                pos_weight_);
  }
  return at::mse_loss(shaped_like(output, target), target);
}

at::Tensor Model::correct(const at::Tensor& output, const at::Tensor& target) const {
  if (!is_classifier()) throw Error("only a step with a cross-entropy loss has right predictions");
  if (loss_->kind == LossKind::cross_entropy) return output.argmax(-1).eq(target).sum();
  const at::Tensor predicted = shaped_like(output, target).gt(0);
  return predicted.eq(target.gt(0.5)).sum();
}

std::vector<NamedTensor> Model::named_parameters() const {
  return list(*network_, [](const Weight& weight) { return weight.is_parameter(); });
}

std::vector<NamedTensor> Model::named_buffers() const {
  return list(*network_, [](const Weight& weight) { return weight.is_buffer(); });
}

std::vector<at::Tensor> Model::statistics() const {
  const auto is_statistic = [](const Weight& weight) {
    return weight.role == layers::Role::buffer;
  };
  return mapped(list(*network_, is_statistic), &NamedTensor::tensor);
}

std::vector<NamedTensor> Model::state_dict() const {
  return list(*network_, [](const Weight& /*weight*/) { return true; });
}

std::vector<ParameterGroup> Model::parameter_groups() const {
  std::vector<ParameterGroup> groups;
  for (size_t i = 0; i < network_->groups.size(); ++i) {
    if (network_->groups[i].empty()) continue;
    groups.push_back(
        {i < optimizer_->groups.size() ? optimizer_->groups[i].settings : optimizer_->defaults});
    for (const Weight* weight : network_->groups[i]) {
      groups.back().parameters.push_back({weight->name, weight->tensor});
    }
  }
  return groups;
}

void Model::to(at::ScalarType type) {
  network_->weights.convert(type);
  if (class_weights_.defined()) class_weights_ = class_weights_.to(type);
  if (pos_weight_) pos_weight_ = pos_weight_->to(type);
}

}  // namespace stepgraph
