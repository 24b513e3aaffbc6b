#include "stepgraph/executor/optim/update.h"

#include <algorithm>
#include <utility>

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDAStream.h>
#include <fmt/format.h>

#include "stepgraph/collectives/step.h"
#include "stepgraph/executor/optim/operators.h"
#include "stepgraph/executor/optim/parameter_shard.h"
#include "stepgraph/executor/optim/update_log.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/cuda.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/scope.h"

namespace stepgraph {
namespace {

thread_local UpdateLog* current_log = nullptr;

// Torch's formula. It sums in float64, since a long float32 sum is itself too far off to judge by.
at::Tensor clip_with_aten(const std::vector<at::Tensor>& gradients,
                          const std::vector<at::Tensor>& terms, const at::Tensor& limit) {
  const std::vector<at::Tensor> norms = mapped(terms, [](const at::Tensor& term) {
    return at::linalg_vector_norm(term, 2, {}, false, at::kDouble);
  });
  const at::Tensor norm = at::stack(norms).norm();
  const at::Tensor factor = (limit.reshape({}) / (norm + 1e-6)).clamp_max(1);
  for (const at::Tensor& gradient : gradients) gradient.mul_(factor);
  return norm.to(at::kFloat);
}

}  // namespace

UpdateLog::UpdateLog(const std::vector<std::shared_ptr<AdoptedOptimizer>>& named, at::Tensor gates,
                     bool by_stock)
    : named_(named),
      gates_(std::move(gates)),
      by_stock_(by_stock),
      outer_(std::exchange(current_log, this)) {}

UpdateLog::~UpdateLog() {
  current_log = outer_;
}

void UpdateLog::update(const std::shared_ptr<AdoptedOptimizer>& optimizer,
                       const UpdateOptions& options) {
  if (std::ranges::find(named_, optimizer) == named_.end()) {
    throw CompileError(
        "The step updates an optimizer that `compile` was not told of. Name it in the options: "
        "{.optimizers = {&optimizer}}.");
  }
  UpdateGuard guard;  // none in a run that is only compared with a replay
  if (DryRun* dry_run = DryRun::current()) {
    if (const auto& communicator = optimizer->sharded_over()) dry_run->use(communicator->id());
    guard = UpdateGuard::of_step(gates_, optimizer->parameters());
  }
  entries_.push_back({optimizer, optimizer->issue_update(guard, options, by_stock_)});
}

void update(torch::optim::Optimizer& optimizer) {
  update(AdoptedOptimizer::of(optimizer));
}

void update(const std::shared_ptr<AdoptedOptimizer>& optimizer, const UpdateOptions& options) {
  if (current_log != nullptr) {
    current_log->update(optimizer, options);
    return;
  }
  const c10::Device device = optimizer->device();
  if (device.is_cuda() && is_capturing(c10::cuda::getCurrentCUDAStream(device.index()).stream())) {
    throw CompileError(
        "A plain capture would freeze this update's settings and step counts. Capture the step "
        "with stepgraph::compile.");
  }
  const UpdateGuard guard = UpdateGuard::of_eager(optimizer->parameters());
  optimizer->allocate();
  optimizer->pull();
  optimizer->upload_settings();
  optimizer->push(optimizer->issue_update(guard, options));
}

std::vector<at::Tensor> gradients_of(at::TensorList parameters) {
  std::vector<at::Tensor> gradients;
  // libtorch lists a tied weight under each name.
  for (const at::Tensor& parameter : distinct(parameters.vec())) {
    if (parameter.grad().defined()) gradients.push_back(parameter.grad());
  }
  return gradients;
}

at::Tensor clip_grad_norm(at::TensorList parameters, double max_norm) {
  if (!(max_norm >= 0)) {
    throw InputError(fmt::format("clip_grad_norm got the limit {}. Give it 0 or more.", max_norm));
  }
  const c10::Device device = parameters.empty() ? c10::Device(at::kCPU) : parameters[0].device();
  return clip_grad_norm(parameters, at::full({}, max_norm, at::dtype(at::kDouble).device(device)));
}

at::Tensor clip_grad_norm(at::TensorList parameters, const at::Tensor& max_norm) {
  const c10::NoGradGuard no_grad;
  const Scope scope("clip");
  const std::vector<at::Tensor> gradients = gradients_of(parameters);
  for (const at::Tensor& gradient : gradients) {
    if (max_norm.numel() != 1 || gradient.device() != max_norm.device() ||
        gradient.layout() != at::kStrided) {
      throw InputError("clip_grad_norm takes dense gradients and one limit, all on one device.");
    }
  }
  if (gradients.empty()) return at::zeros({}, max_norm.options().dtype(at::kFloat));
  const std::vector<at::Tensor> terms = terms_of_norm(parameters);
  if (current_log != nullptr && current_log->by_stock())
    return clip_with_aten(gradients, terms, max_norm);
  const auto [norm, factor] = operators::clip_factor(terms, max_norm.to(at::kDouble));
  operators::scale(gradients, factor);
  return norm;
}

}  // namespace stepgraph
