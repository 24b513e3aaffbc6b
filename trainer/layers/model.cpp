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

ModelSummary build_network(const StepFile& file, const BatchLayout& layout, Network& network) {
  layers::Builder(file, layout, network).build();
  const layers::TensorType& output = network.body.outputs[0];
  ModelSummary summary{std::ssize(network.sites), network.weights.parameters(),
                       network.weights.trainable(), output.shape};
  summary.rows = network.traits.rows;
  summary.outline = std::move(network.outline);
  for (const Weight& weight : network.weights.all()) {
    summary.weights.push_back({weight.name, weight.shape, weight.owner().name});
  }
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
  Network network{.ranks = ranks};
  ModelSummary summary = build_network(file, layout, network);
  if (file.optimizer) network.weights.groups(*file.optimizer);
  return summary;
}

struct Model::State {
  ModelOptions options;
  std::vector<size_t> inputs;  // for each, where the layers that name it look for it
  std::optional<LossSpec> loss;
  std::optional<OptimizerSpec> optimizer;
  Network network;
  ModelSummary summary;
  std::vector<std::vector<const Weight*>> groups;
  std::optional<at::Tensor> pos_weight;
  bool dropout = true;
};

Model::Model(const StepFile& file, const BatchLayout& layout, ModelOptions options)
    : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.network.ranks = options.ranks;
  state.options = std::move(options);
  state.inputs.resize(layout.inputs.size());
  std::iota(state.inputs.begin(), state.inputs.end(), 0);
  state.loss = file.loss;
  state.optimizer = file.optimizer;
  state.summary = build_network(file, layout, state.network);
  if (file.optimizer) state.groups = state.network.weights.groups(*file.optimizer);
  state.network.weights.allocate(state.options.device, file.channels_last);
  if (file.loss && file.loss->pos_weight) {
    state.pos_weight =
        at::full({}, *file.loss->pos_weight, at::device(state.options.device).dtype(at::kFloat));
  }
}

Model::~Model() = default;
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;

at::Tensor Model::forward(std::span<const at::Tensor> inputs, bool training) const {
  if (inputs.size() != state_->inputs.size()) {
    throw Error(fmt::format("the model takes {} inputs, but got {}. Leave the target out.",
                            state_->inputs.size(), inputs.size()));
  }
  layers::Pass pass{state_->options, training, training && state_->dropout};
  pass.kept.resize(state_->network.kept_values);
  for (size_t i = 0; i < inputs.size(); ++i) pass.kept[state_->inputs[i]] = {inputs[i]};
  return state_->network.body.forward({inputs.begin(), inputs.end()}, pass)[0];
}

void Model::reorder_inputs(const StepFile& file, const BatchLayout& layout,
                           const std::vector<size_t>& order) {
  state_->summary = check_model(file, layout, state_->options.ranks);
  const std::vector<size_t> before = state_->inputs;
  for (size_t i = 0; i < order.size(); ++i) state_->inputs[i] = before[order[i]];
}

at::Tensor Model::loss(const at::Tensor& output, const at::Tensor& target) const {
  if (!state_->loss) throw Error("this step has no loss. Add `loss` to its step file.");
  const Scope scope("loss");
  if (state_->loss->kind == LossKind::cross_entropy) {
    constexpr int64_t no_ignored_label = -100;
    const at::Tensor logits = output.flatten(0, -2);
    return at::cross_entropy_loss(logits, target.flatten(), {}, at::Reduction::Mean,
                                  no_ignored_label, state_->loss->label_smoothing);
  }
  if (state_->loss->kind == LossKind::binary_cross_entropy) {
    return at::binary_cross_entropy_with_logits(shaped_like(output, target), target, {},
                                                state_->pos_weight);
  }
  return at::mse_loss(shaped_like(output, target), target);
}

bool Model::is_classifier() const {
  return state_->loss && state_->loss->kind != LossKind::squared_error;
}

at::Tensor Model::correct(const at::Tensor& output, const at::Tensor& target) const {
  if (!is_classifier()) throw Error("only a step with a cross-entropy loss has right predictions");
  if (state_->loss->kind == LossKind::cross_entropy) return output.argmax(-1).eq(target).sum();
  const at::Tensor predicted = shaped_like(output, target).gt(0);
  return predicted.eq(target.gt(0.5)).sum();
}

std::vector<NamedTensor> Model::named_parameters() const {
  return list(state_->network, [](const Weight& weight) { return weight.is_parameter(); });
}

std::vector<NamedTensor> Model::named_buffers() const {
  return list(state_->network, [](const Weight& weight) { return weight.is_buffer(); });
}

std::vector<at::Tensor> Model::statistics() const {
  const auto is_statistic = [](const Weight& weight) {
    return weight.role == layers::Role::buffer;
  };
  return mapped(list(state_->network, is_statistic), &NamedTensor::tensor);
}

std::vector<NamedTensor> Model::state_dict() const {
  return list(state_->network, [](const Weight& /*weight*/) { return true; });
}

std::vector<ParameterGroup> Model::parameter_groups() const {
  std::vector<ParameterGroup> groups;
  for (size_t i = 0; i < state_->groups.size(); ++i) {
    if (state_->groups[i].empty()) continue;
    const OptimizerSpec& optimizer = *state_->optimizer;
    groups.push_back(
        {i < optimizer.groups.size() ? optimizer.groups[i].settings : optimizer.defaults});
    for (const Weight* weight : state_->groups[i]) {
      groups.back().parameters.push_back({weight->name, weight->tensor});
    }
  }
  return groups;
}

const ModelSummary& Model::summary() const {
  return state_->summary;
}

StreamOptions Model::streams() const {
  return state_->network.streams;
}

bool Model::has_kinks() const {
  return state_->network.traits.kinks;
}

bool Model::has_dropout() const {
  return state_->network.traits.dropout;
}

bool Model::has_batch_norm() const {
  return state_->network.traits.batch_norm;
}

void Model::set_dropout(bool enabled) {
  state_->dropout = enabled;
}

void Model::to(at::ScalarType type) {
  state_->network.weights.convert(type);
  if (state_->pos_weight) state_->pos_weight = state_->pos_weight->to(type);
}

}  // namespace stepgraph
