#include "stepgraph/executor/follow/functional_update.h"

#include <algorithm>
#include <map>

#include <ATen/ATen.h>

#include "stepgraph/executor/follow/follower.h"
#include "stepgraph/executor/follow/numbers.h"
#include "stepgraph/executor/optim/guard.h"
#include "stepgraph/executor/optim/operators.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/scope.h"

namespace stepgraph {
namespace {

bool lies_like(const at::Tensor& tensor, const at::Tensor& parameter) {
  return tensor.defined() && is_plain_tensor(tensor) && tensor.device() == parameter.device() &&
         tensor.dtype() == parameter.dtype() && tensor.sizes() == parameter.sizes() &&
         same_layout(tensor, parameter);
}

bool can_update(const GroupUpdate& group, c10::Device device) {
  const size_t count = group.parameters.size();
  for (size_t i = 0; i < count; ++i) {
    const at::Tensor& parameter = group.parameters[i];
    const auto fits = [&](const std::vector<at::Tensor>& list) {
      return list.size() == count && lies_like(list[i], parameter);
    };
    if (!is_plain_tensor(parameter) || parameter.device() != device || parameter.numel() == 0 ||
        !parameter.is_floating_point() || parameter.itemsize() < 2 ||
        !parameter.is_non_overlapping_and_dense() || !fits(group.gradients) ||
        !std::ranges::all_of(group.moments, fits)) {
      return false;
    }
  }
  const auto is_count = [&](const at::Tensor& step) {
    return is_plain_tensor(step) && step.scalar_type() == at::kFloat && step.dim() == 0 &&
           step.device() == group.steps[0].device() && (step.is_cpu() || step.device() == device);
  };
  const bool counts_on_host = !group.steps.empty() && group.steps[0].is_cpu();
  return count > 0 && distinct(group.parameters).size() == count &&
         std::ranges::all_of(group.steps, is_count) &&
         !(counts_on_host && group.options.found_inf.defined());
}

bool counts_on_gpu(const GroupUpdate& group) {
  return !group.steps.empty() && !group.steps[0].is_cpu();
}

void add_to_counts(at::TensorList steps, const std::optional<at::Tensor>& skip,
                   const std::optional<at::Tensor>& gates) {
  if (gates) {
    operators::count_step(steps, skip, *gates);
  } else if (skip) {
    at::_foreach_add_(steps, skip->eq(0).to(at::kFloat));
  } else {
    at::_foreach_add_(steps, 1);
  }
}

// How many updates each parameter has had. Those of a stock SGD with a moment are past the first.
at::Tensor take_counts(const GroupUpdate& group, Follower& follower, Follower::Update& noted) {
  if (counts_on_gpu(group)) return at::stack(group.steps).to(at::kLong);
  for (const at::Tensor& step : group.steps) follower.back_up(step);
  std::vector<at::Scalar> counts(std::max(group.parameters.size(), group.steps.size()), 1);
  for (size_t i = 0; i < group.steps.size(); ++i)
    counts[i] = static_cast<int64_t>((*group.steps[i].mutable_data_ptr<float>())++);
  noted.steps = group.steps;
  noted.counts = follower.next_number();
  return numbers_on(follower.device(), at::kLong, counts);
}

}  // namespace

bool update_group(const GroupUpdate& group) {
  Follower* follower = Follower::current();
  if (follower == nullptr || !can_update(group, follower->device())) return false;
  const UpdateGuard guard = follower->guard_for(group.parameters);
  const c10::NoGradGuard no_grad;
  const Scope scope{std::string(own_calls::optimizer_scope)};
  const auto& [grad_scale, found_inf] = group.options;
  if (grad_scale.defined())
    operators::scale(group.gradients, grad_scale.to(at::kDouble).reciprocal());
  std::optional<at::Tensor> skip;
  if (found_inf.defined()) skip = found_inf.reshape({}).to(at::kFloat);

  Follower::Update noted;
  const at::Tensor counts = take_counts(group, *follower, noted);
  noted.settings = follower->next_number();
  const at::Tensor settings =
      numbers_on(follower->device(), at::kDouble,
                 {std::begin(group.settings.at), std::end(group.settings.at)})
          .view({1, device::Settings::count});
  const std::optional<at::Tensor> gates = guard.issue();
  if (counts_on_gpu(group)) add_to_counts(group.steps, skip, gates);
  if (gates) noted.gated = std::make_shared<const std::vector<at::Tensor>>(noted.steps);
  follower->note_update(std::move(noted));

  std::map<at::ScalarType, std::vector<int64_t>> batches;
  for (int64_t i = 0; i < std::ssize(group.parameters); ++i)
    batches[group.parameters[i].scalar_type()].push_back(i);
  const std::string rule = group.kind->rule_name(group.kind->kept(group.settings));
  for (const auto& [type, indices] : batches) {
    std::vector<at::Tensor> parameters;
    std::vector<at::Tensor> gradients;
    std::vector<at::Tensor> moments;
    for (const int64_t i : indices) {
      parameters.push_back(group.parameters[i]);
      gradients.push_back(group.gradients[i]);
      for (const std::vector<at::Tensor>& list : group.moments) moments.push_back(list[i]);
    }
    const std::vector<int64_t> rows(indices.size(), 0);
    operators::update(parameters, gradients, moments,
                      operators::advance(counts, settings, indices, rows, rule, skip), gates, rule);
  }
  // Autograd then refuses a backward through the old weights, as it does after a stock step.
  for (const at::Tensor& parameter : group.parameters)
    parameter.unsafeGetTensorImpl()->bump_version();
  return true;
}

}  // namespace stepgraph
