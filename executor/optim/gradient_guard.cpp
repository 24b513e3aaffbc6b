// The decisions are plain calls on single numbers, which the compiler fuses.
#include "stepgraph/executor/optim/gradient_guard.h"

#include <limits>

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "stepgraph/executor/optim/adopted.h"
#include "stepgraph/executor/optim/operators.h"
#include "stepgraph/executor/optim/parameter_shard.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/scope.h"

namespace stepgraph {
namespace {

constexpr double largest = std::numeric_limits<double>::max();
constexpr double least_scale = 0x1p-24;  // from 0 it could never grow again

void check(const GuardOptions& options) {
  const LossScaling scaling = options.loss_scaling.value_or(LossScaling());
  if (!(scaling.initial > 0 && scaling.growth >= 1 && scaling.backoff > 0 && scaling.backoff <= 1 &&
        scaling.growth_every > 0)) {
    throw InputError(
        "A loss scale starts above 0, grows by 1 or more after 1 or more steps, and backs off by "
        "more than 0 and at most 1.");
  }
  if (!(options.skip_above.value_or(1) > 0 && options.clip.value_or(1) > 0)) {
    throw InputError("A guard's `skip_above` and `clip` must be above 0.");
  }
}

}  // namespace

GuardReport GuardReport::read(const at::Tensor& report) {
  return read(report.cpu().const_data_ptr<double>());
}

GuardReport GuardReport::read(const double* numbers) {
  return {numbers[0], numbers[1], static_cast<int64_t>(numbers[2]),
          static_cast<int64_t>(numbers[3])};
}

GradientGuard::GradientGuard(torch::optim::Optimizer& optimizer, const GuardOptions& options)
    : GradientGuard(AdoptedOptimizer::of(optimizer), options) {}

GradientGuard::GradientGuard(std::shared_ptr<AdoptedOptimizer> optimizer,
                             const GuardOptions& options)
    : optimizer_(std::move(optimizer)), options_(options) {
  check(options);
  const auto on_device = at::device(optimizer_->device());
  scale_ = at::full({}, options.loss_scaling ? options.loss_scaling->initial : 1,
                    on_device.dtype(at::kDouble));
  steps_at_scale_ = at::zeros({}, on_device.dtype(at::kLong));
  skipped_in_a_row_ = at::zeros_like(steps_at_scale_);
}

at::Tensor GradientGuard::scaled(const at::Tensor& loss) const {
  return options_.loss_scaling ? loss * scale_.to(at::kFloat) : loss;
}

at::Tensor GradientGuard::update() const {
  return update(
      [this](const at::Tensor& skip) { stepgraph::update(optimizer_, {.found_inf = skip}); });
}

at::Tensor GradientGuard::update(const std::function<void(const at::Tensor&)>& step) const {
  const c10::NoGradGuard no_grad;
  const std::vector<at::Tensor> gradients = gradients_of(optimizer_->parameters());
  at::Tensor norm;
  at::Tensor skip;
  {
    const Scope scope("guard");
    const std::vector<at::Tensor> terms = terms_of_norm(optimizer_->parameters());
    norm = std::get<0>(operators::clip_factor(terms, scale_)).to(at::kDouble) / scale_;
    skip = norm.le(options_.skip_above.value_or(largest)).logical_not();
    at::Tensor factor = scale_.reciprocal();
    if (options_.clip) factor = factor * ((norm + 1e-6).reciprocal() * *options_.clip).clamp_max(1);
    if (options_.clip || options_.loss_scaling) operators::scale(gradients, factor);
    if (options_.loss_scaling) adapt_scale(norm.le(largest));
    skipped_in_a_row_.add_(1).mul_(skip);
  }
  step(skip);
  const Scope scope("guard");
  return at::stack(
      {norm, scale_, optimizer_->skipped().to(at::kDouble), skipped_in_a_row_.to(at::kDouble)});
}

void GradientGuard::adapt_scale(const at::Tensor& finite) const {
  const auto& [initial, growth, backoff, growth_every] = *options_.loss_scaling;
  const at::Tensor steps = (steps_at_scale_ + 1) * finite;
  const at::Tensor waits = steps.lt(growth_every);
  steps_at_scale_.copy_(steps * waits);
  scale_.copy_(at::where(finite, at::where(waits, scale_, scale_ * growth),
                         (scale_ * backoff).clamp_min(least_scale)));
}

std::vector<NamedTensor> GradientGuard::state() const {
  std::vector<NamedTensor> all{{"skipped", optimizer_->skipped()},
                               {"skipped_in_a_row", skipped_in_a_row_}};
  if (options_.loss_scaling) {
    all.insert(all.end(), {{"loss_scale", scale_}, {"steps_at_scale", steps_at_scale_}});
  }
  return all;
}

}  // namespace stepgraph
