#include "stepgraph/trainer/job/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <ATen/ATen.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/optimizer.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/executor/optim/parameter_shard.h"
#include "stepgraph/executor/optim/stock.h"

namespace stepgraph::reference {
namespace {

// Visits the name and the optimizer's state of each parameter that has had an update.
template <typename Visit>
void for_each_state(Job& job, const Visit& visit) {
  if (job.optimizer() == nullptr) return;
  const std::unique_ptr<StockOptimizer> stock = wrap_optimizer(*job.optimizer());
  for (const auto& [name, parameter] : job.model().named_parameters()) {
    if (const auto state = stock->state(parameter)) visit(name, *state);
  }
}

// A float32 sum of many squares is itself further off than the bound on the update, so the stock
// function gets float64 copies.
void clip(const std::vector<at::Tensor>& parameters, double limit) {
  std::vector<at::Tensor> holders;
  for (const at::Tensor& parameter : parameters) {
    holders.push_back(parameter.detach());
    holders.back().mutable_grad() = parameter.grad().to(at::kDouble);
  }
  torch::nn::utils::clip_grad_norm_(holders, limit);
  for (size_t i = 0; i < holders.size(); ++i) parameters[i].grad().copy_(holders[i].grad());
}

template <typename Convert>
Tensors converted(Job& job, Tensors tensors, const Convert& convert) {
  std::map<std::string, at::Tensor> owners;
  for (const auto& [name, tensor] : job.model().state_dict()) owners[name] = tensor;
  for (auto& [name, tensor] : tensors) tensor = convert(tensor, owners.at(name));
  return tensors;
}

}  // namespace

Tensors wholes_of(Job& job, Tensors shards) {
  return converted(job, std::move(shards), whole_of);
}

Tensors shards_of(Job& job, Tensors wholes) {
  return converted(job, std::move(wholes), shard_of);
}

void copy_values(const Tensors& to, const Tensors& from) {
  const c10::NoGradGuard no_grad;
  const Tensors targets = namesakes(to, from);
  for (size_t i = 0; i < from.size(); ++i) targets[i].tensor.copy_(from[i].tensor);
}

Results results_of(const Model& model, const at::Tensor& output) {
  Results results{.output = {{"output", output.detach()}}};
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (parameter.grad().defined()) results.gradients.push_back({name, parameter.grad()});
  }
  std::ranges::reverse(results.gradients);
  for (const NamedTensor& buffer : model.named_buffers()) {
    (buffer.tensor.is_floating_point() ? results.buffers : results.counts).push_back(buffer);
  }
  return results;
}

Results results_of(Job& job, const at::Tensor& output) {
  Results results = results_of(job.model(), output);
  if (job.guard() == nullptr) return results;
  for (NamedTensor& gradient : results.gradients)
    gradient.tensor = gradient.tensor / job.guard()->loss_scale();
  return results;
}

double norm_of(const Tensors& tensors) {
  double squares = 0;
  for (const NamedTensor& named : tensors)
    squares += named.tensor.to(at::kDouble).square().sum().item<double>();
  return std::sqrt(squares);
}

Float64Copy::Float64Copy(Job& job)
    : job_(job),
      model_(job.file(), job.dataset().layout(), model_options(job.device(), job.communicator())) {
  model_.to(at::kDouble);
  model_.set_dropout(false);
}

// Neither autocast nor TF32 touches float64, whatever is switched on around this call.
at::Tensor Float64Copy::compute_batch(const Inputs& inputs) {
  std::vector<at::Tensor> tensors = inputs.tensors();
  for (at::Tensor& tensor : tensors) {
    if (tensor.is_floating_point()) tensor = tensor.to(at::kDouble);
  }
  const c10::AutoGradMode grad_mode(job_.optimizer() != nullptr);
  at::Tensor output = model_.forward({tensors.data(), job_.dataset().layout().inputs.size()}, true);
  if (!job_.file().loss) return output;
  const at::Tensor loss = model_.loss(output, tensors.back()) * job_.share_of(inputs);
  if (job_.optimizer() != nullptr) loss.backward();
  return loss.detach();
}

Results Float64Copy::compute(const std::vector<Inputs>& step) {
  copy_values(model_.state_dict(), job_.model().state_dict());
  for (const NamedTensor& parameter : model_.named_parameters()) {
    parameter.tensor.mutable_grad().reset();
  }
  at::Tensor output = compute_batch(step[0]);
  for (size_t i = 1; i < step.size(); ++i) output += compute_batch(step[i]);
  Results results = results_of(model_, output);
  Communicator* communicator = job_.file().loss ? job_.communicator().get() : nullptr;
  if (communicator != nullptr) {
    std::vector<at::Tensor> parts{results.output[0].tensor};
    for (const NamedTensor& gradient : results.gradients) parts.push_back(gradient.tensor);
    communicator->all_reduce(parts).synchronize();
  }
  return results;
}

void stock_update(Job& job, const Tensors& gradients) {
  if (const std::optional<GuardOptions>& guard = job.file().optimizer->guard) {
    if (!(norm_of(gradients) <= guard->skip_above.value_or(std::numeric_limits<float>::max())))
      return;
  }
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> parameters;
  const Tensors owners = namesakes(job.model().named_parameters(), gradients);
  for (size_t i = 0; i < owners.size(); ++i) {
    owners[i].tensor.mutable_grad() = gradients[i].tensor.clone();
    parameters.push_back(owners[i].tensor);
  }
  if (const std::optional<double> limit = job.file().optimizer->clip) clip(parameters, *limit);
  job.optimizer()->step();
}

std::map<std::string, Tensors> moments_of(Job& job) {
  job.gather_optimizer_state();
  std::map<std::string, Tensors> moments;
  for_each_state(job, [&](const std::string& name, const auto& state) {
    const auto& kinds = job.file().optimizer->kind->moments;
    for (size_t m = 0; m < kinds.size(); ++m) {
      if (state.moments[m]->defined()) moments[kinds[m].name].push_back({name, *state.moments[m]});
    }
  });
  return moments;
}

Tensors update_counts_of(Job& job) {
  Tensors counts;
  for_each_state(job, [&](const std::string& name, const auto& state) {
    if (state.count) counts.push_back({name, at::scalar_tensor(*state.count, at::kLong)});
  });
  return counts;
}

}  // namespace stepgraph::reference
