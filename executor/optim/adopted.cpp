#include "stepgraph/executor/optim/adopted.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_set>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/executor/optim/operators.h"
#include "stepgraph/executor/optim/parameter_shard.h"
#include "stepgraph/executor/outside/anchor.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/record/call.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/scope.h"
#include "stepgraph/support/shared_by_key.h"
#include "stepgraph/support/text.h"

namespace stepgraph {
namespace {

// Copies from the host without waiting for the GPU.
void upload(const at::Tensor& to, const void* from) {
  at::Tensor staged;
  {
    const Interception::Pause unseen;
    staged = at::empty(to.sizes(), at::dtype(to.dtype()).pinned_memory(to.is_cuda()));
    std::memcpy(staged.data_ptr(), from, staged.nbytes());
  }
  to.copy_(staged, /*non_blocking=*/true);
}

bool can_serve_as_moment(const at::Tensor* stored, const at::Tensor& parameter) {
  return stored != nullptr && stored->defined() && stored->device() == parameter.device() &&
         stored->dtype() == parameter.dtype() && stored->sizes() == parameter.sizes() &&
         same_layout(*stored, parameter) && stored->storage().nbytes() == stored->nbytes();
}

at::Tensor gradient_laid_out_like(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  if (gradient.layout() != at::kStrided) {
    throw InputError("stepgraph's optimizers take dense gradients. Turn `sparse` off.");
  }
  if (gradient.dtype() == parameter.dtype() && same_layout(gradient, parameter)) return gradient;
  return at::empty_like(parameter).copy_(gradient);
}

}  // namespace

// Parameters of one type and rule. Their parts take one call, and their tails another.
struct AdoptedOptimizer::Batch {
  struct Operands {
    std::vector<at::Tensor> parameters;
    std::vector<at::Tensor> gradients;
    std::vector<at::Tensor> moments;
  };

  std::vector<int64_t> indices;
  std::vector<int64_t> groups;
  std::array<Operands, 2> pieces;

  void add(std::vector<at::Tensor> Operands::* list, const Shards::Pieces& tensors) {
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (tensors[i].defined()) (pieces[i].*list).push_back(tensors[i]);
    }
  }
};

std::shared_ptr<AdoptedOptimizer> AdoptedOptimizer::of(torch::optim::Optimizer& optimizer) {
  static SharedByKey<AdoptedOptimizer> all;
  return all.get(
      &optimizer, [&] { return std::make_shared<AdoptedOptimizer>(wrap_optimizer(optimizer)); },
      [](const AdoptedOptimizer&) { return true; });
}

AdoptedOptimizer::AdoptedOptimizer(std::unique_ptr<StockOptimizer> stock)
    : stock_(std::move(stock)) {
  std::unordered_set<const c10::TensorImpl*> seen;
  for (size_t group = 0; group < stock_->groups(); ++group) {
    Rule& rule = rules_.emplace_back(Rule{stock_->kind().kept(stock_->settings(group))});
    for (size_t m = 0; m < device::most_moments; ++m) {
      if ((rule.kept >> m) % 2 != 0) rule.places.push_back(m);
    }
    for (const at::Tensor& tensor : stock_->parameters(group)) {
      listed_.push_back(tensor.unsafeGetTensorImpl());
      if (seen.insert(listed_.back()).second)
        parameters_.push_back({tensor, static_cast<int>(group)});
    }
    listed_.push_back(nullptr);
  }
  if (parameters_.empty()) throw InputError("The optimizer has no parameters. Give it some.");
  const c10::Device device = parameters_[0].tensor.device();
  for (const Parameter& parameter : parameters_) {
    if (parameter.tensor.device() == device && parameter.tensor.is_non_overlapping_and_dense())
      continue;
    throw InputError(fmt::format(
        "The optimizer's parameter of shape {} is not a dense tensor on {}. Keep an optimizer's "
        "parameters on one device, and make that one contiguous.",
        format_shape(parameter.tensor.sizes()), device.str()));
  }
  settings_.resize(rules_.size());
  device_settings_ = at::zeros({std::ssize(rules_), device::Settings::count},
                               at::dtype(at::kDouble).device(device));
  counts_ = at::zeros({std::ssize(parameters_)}, at::dtype(at::kLong).device(device));
  skipped_ = at::zeros({}, counts_.options());
}

std::vector<at::Tensor> AdoptedOptimizer::parameters() const {
  return mapped(parameters_, &Parameter::tensor);
}

std::vector<std::string> AdoptedOptimizer::moment_names(size_t index) const {
  return mapped(rules_[parameters_[index].group].places,
                [&](size_t place) { return stock_->kind().moments[place].name; });
}

StockOptimizer::Moments AdoptedOptimizer::placed(int64_t group,
                                                 std::span<const at::Tensor> moments) const {
  StockOptimizer::Moments all{};
  for (size_t m = 0; m < moments.size(); ++m) all[rules_[group].places[m]] = &moments[m];
  return all;
}

void AdoptedOptimizer::shard(std::shared_ptr<Communicator> communicator) {
  if (sharded_over() == communicator) return;
  const auto has_moments = [](const Parameter& parameter) { return !parameter.moments.empty(); };
  if (sharded_over() || std::ranges::any_of(parameters_, has_moments)) {
    throw InputError(
        "An executor or a Sharding already holds this optimizer. Shard it first, once.");
  }
  if (communicator->device() != device()) {
    throw InputError(fmt::format("An optimizer on {} cannot be sharded by a communicator on {}.",
                                 device().str(), communicator->device().str()));
  }
  shards_ = Shards(std::move(communicator));
}

// Either the optimizer is sharded or the parameter is, and the other changes nothing.
at::Tensor AdoptedOptimizer::whole_moment(const at::Tensor& own,
                                          const at::Tensor& parameter) const {
  return whole_of(shards_.whole(own, parameter), parameter);
}

at::Tensor AdoptedOptimizer::own_moment(const at::Tensor& whole,
                                        const at::Tensor& parameter) const {
  return shards_.own(shard_of(whole, parameter), parameter);
}

void AdoptedOptimizer::gather_state() {
  const c10::NoGradGuard no_grad;
  settle_counts();
  pull();
  for (const Parameter& parameter : parameters_) {
    if (parameter.moments.empty() || parameter.count == 0) continue;
    std::vector<at::Tensor> whole = parameter.handles;
    for (at::Tensor& moment : whole) moment = whole_moment(moment, parameter.tensor);
    stock_->set_state(parameter.tensor, parameter.count, placed(parameter.group, whole));
  }
}

AdoptedOptimizer::Saved AdoptedOptimizer::saved(size_t index) const {
  const c10::NoGradGuard no_grad;
  Saved saved{counts_[static_cast<int64_t>(index)], parameters_[index].moments};
  for (at::Tensor& moment : saved.moments) moment = whole_moment(moment, parameters_[index].tensor);
  return saved;
}

void AdoptedOptimizer::restore(size_t index, const Saved& saved) {
  const c10::NoGradGuard no_grad;
  Parameter& parameter = parameters_[index];
  for (size_t m = 0; m < parameter.moments.size(); ++m) {
    parameter.moments[m].copy_(own_moment(saved.moments[m], parameter.tensor));
  }
  set_count(parameter, saved.count.item<int64_t>());
  counts_stale_ = true;
}

void AdoptedOptimizer::set_count(Parameter& parameter, int64_t count) {
  parameter.count = count;
  if (!parameter.moments.empty())
    stock_->set_state(parameter.tensor, count, placed(parameter.group, parameter.handles));
}

void AdoptedOptimizer::settle_counts() {
  if (!std::exchange(unsettled_, false)) return;
  pull();
  const at::Tensor counts = counts_.cpu();
  for (size_t i = 0; i < parameters_.size(); ++i)
    set_count(parameters_[i], counts.const_data_ptr<int64_t>()[i]);
}

void AdoptedOptimizer::allocate() {
  counts_stale_ = stock_->refresh() || counts_stale_;
  for (Parameter& parameter : parameters_) {
    const at::Tensor& tensor = parameter.tensor;
    if (!parameter.moments.empty() || !(tensor.requires_grad() || tensor.grad().defined()))
      continue;
    if (sharded_over() && find_sharded(tensor)) {
      throw InputError(
          "The optimizer's parameters are sharded, and so its moments are already. Remove its "
          "Sharding.");
    }
    const std::optional<StockOptimizer::State> state = stock_->state(tensor);
    for (const size_t m : rules_[parameter.group].places) {
      const at::Tensor* stored = state ? state->moments[m] : nullptr;
      const bool serves = !shards_.split(tensor) && can_serve_as_moment(stored, tensor);
      parameter.handles.push_back(serves ? *stored : shards_.zero_moment(tensor));
      parameter.moments.push_back(make_handle(parameter.handles.back()));
    }
  }
}

void AdoptedOptimizer::check_parameters() const {
  auto next = listed_.begin();
  const auto is_next = [&](const c10::TensorImpl* tensor) {
    if (next == listed_.end()) return false;
    return *next++ == tensor;
  };
  bool same = stock_->groups() == rules_.size();
  for (size_t group = 0; same && group < rules_.size(); ++group) {
    for (const at::Tensor& tensor : stock_->parameters(group)) {
      same = same && is_next(tensor.unsafeGetTensorImpl());
    }
    const OptimizerKind& kind = stock_->kind();
    unsigned needed = kind.kept(stock_->settings(group));
    for (const size_t m : rules_[group].places) needed |= kind.moments[m].may_idle ? 1U << m : 0;
    same = same && is_next(nullptr) && needed == rules_[group].kept;
  }
  if (!same) {
    throw Error(
        "Since it was compiled, the optimizer has gained or lost parameters, or a setting such as "
        "momentum or amsgrad was switched. Destroy its executors, and compile again.");
  }
}

bool AdoptedOptimizer::pull_state(size_t index) {
  Parameter& parameter = parameters_[index];
  const std::optional<StockOptimizer::State> state = stock_->state(parameter.tensor);
  if (!state && parameter.count == 0) return false;
  bool replaced = false;
  bool moved = false;
  for (size_t m = 0; m < parameter.moments.size(); ++m) {
    const at::Tensor* stored = state ? state->moments[rules_[parameter.group].places[m]] : nullptr;
    const at::Tensor& moment = parameter.moments[m];
    at::Tensor& handle = parameter.handles[m];
    if (stored != nullptr && is_handle(*stored, handle, moment)) continue;
    replaced = true;
    // A state that was taken before this one was loaded keeps its values.
    if (leave_to_holders(moment, handle)) {
      handle = make_handle(moment);
      moved = true;
    }
    if (stored == nullptr || !stored->defined()) {
      moment.zero_();
    } else if (stored->sizes() == moment.sizes()) {
      moment.copy_(*stored);
    } else if (stored->sizes() == whole_sizes(parameter.tensor)) {
      moment.copy_(own_moment(*stored, parameter.tensor));
    } else {
      throw InputError(fmt::format(
          "The optimizer's state has a moment of shape {} for a parameter of shape {}. Load the "
          "state that was saved with this model. A sharded one needs the same Sharding again.",
          format_shape(stored->sizes()), format_shape(parameter.tensor.sizes())));
    }
  }
  parameter.count = state ? state->count.value_or(std::max<int64_t>(parameter.count, 1)) : 0;
  if (replaced) set_count(parameter, parameter.count);
  return moved;
}

bool AdoptedOptimizer::pull() {
  counts_stale_ = stock_->refresh() || counts_stale_;
  check_parameters();
  for (size_t group = 0; group < settings_.size(); ++group)
    settings_[group] = stock_->settings(group);
  bool moved = false;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (parameters_[i].moments.empty()) continue;
    const int64_t count = parameters_[i].count;
    moved = pull_state(i) || moved;
    counts_stale_ = counts_stale_ || parameters_[i].count != count;
  }
  if (!counts_stale_) return moved;
  upload(counts_, mapped(parameters_, &Parameter::count).data());
  stock_->counts_changed(counts_, false);
  counts_stale_ = false;
  return moved;
}

void AdoptedOptimizer::upload_settings() const {
  upload(device_settings_, settings_.data());
}

double AdoptedOptimizer::shrink(size_t index) const {
  return shrink_of(settings_[parameters_[index].group]);
}

std::vector<int> AdoptedOptimizer::issue_update(const UpdateGuard& guard,
                                                const UpdateOptions& options, bool by_stock) const {
  const c10::NoGradGuard no_grad;
  const Scope scope{std::string(own_calls::optimizer_scope)};
  if (options.grad_scale.defined()) {
    operators::scale(gradients_of(parameters()), options.grad_scale.to(at::kDouble).reciprocal());
  }
  std::optional<at::Tensor> skip;
  if (options.found_inf.defined()) {
    skip = options.found_inf.reshape({}).to(at::kFloat);
    skipped_.add_(skip->ne(0));
    may_skip_ = !stock_->follows_counts();
  }
  std::map<std::pair<at::ScalarType, unsigned>, Batch> batches;
  std::vector<int> updated;
  std::vector<at::Tensor> weights;
  for (int i = 0; i < std::ssize(parameters_); ++i) {
    const auto& [tensor, group, count, moments, handles] = parameters_[i];
    if (!tensor.grad().defined()) continue;
    if (moments.size() != rules_[group].places.size()) {
      throw CompileError(
          "The step gives a frozen parameter a gradient. Unfreeze it before compiling.");
    }
    Batch& batch = batches[{tensor.scalar_type(), rules_[group].kept}];
    batch.indices.push_back(i);
    batch.groups.push_back(group);
    batch.add(&Batch::Operands::parameters, shards_.pieces(tensor));
    batch.add(&Batch::Operands::gradients, shards_.pieces(gradient_laid_out_like(tensor)));
    for (const at::Tensor& moment : moments) {
      batch.add(&Batch::Operands::moments, shards_.pieces_of_own(moment, tensor));
    }
    updated.push_back(i);
    weights.push_back(tensor);
  }
  if (updated.empty()) return updated;

  const std::optional<at::Tensor> gates = guard.issue();
  for (const auto& [kind, batch] : batches) {
    if (by_stock) {
      const Interception::Pause unseen;
      if (!skip || !skip->is_nonzero()) update_by_stock(batch);
      continue;
    }
    const std::string rule = stock_->kind().rule_name(kind.second);
    const at::Tensor coefficients =
        operators::advance(counts_, device_settings_, batch.indices, batch.groups, rule, skip);
    for (const auto& [parameters, gradients, moments] : batch.pieces) {
      if (std::ranges::none_of(parameters, &at::Tensor::numel)) continue;
      operators::update(parameters, gradients, moments, coefficients, gates, rule);
    }
  }
  stock_->counts_changed(counts_, skip.has_value());
  shards_.gather(weights).wait();
  return updated;
}

// Weights of 16 bits are updated in float32 and then rounded, as torch's fused optimizers do.
void AdoptedOptimizer::update_by_stock(const Batch& batch) const {
  const auto widened = [](const at::Tensor& tensor) {
    return tensor.variable_data().to(at::toOpMathType(tensor.scalar_type()));
  };
  const at::Tensor counts = counts_.to(at::kCPU, at::kLong, false, /*copy=*/true);
  for (const auto& [weights, gradients, moments] : batch.pieces) {
    for (size_t i = 0; i < weights.size(); ++i) {
      const size_t each = moments.size() / weights.size();
      const std::span own = std::span(moments).subspan(i * each, each);
      const std::vector<at::Tensor> state = mapped(own, widened);
      const at::Tensor weight = widened(weights[i]);
      weight.mutable_grad() = widened(gradients[i]).clone();
      stock_->step(batch.groups[i], weight, counts.const_data_ptr<int64_t>()[batch.indices[i]],
                   placed(batch.groups[i], state));
      weights[i].variable_data().copy_(weight);
      for (size_t m = 0; m < each; ++m) own[m].copy_(state[m]);
    }
  }
  for (const int64_t index : batch.indices) ++counts.data_ptr<int64_t>()[index];
  counts_.copy_(counts);
}

void AdoptedOptimizer::push(const std::vector<int>& updated) {
  unsettled_ = may_skip_;
  for (const int index : updated) {
    set_count(parameters_[index], parameters_[index].count + 1);
    // Autograd then refuses a backward through the old weights, as it does after a stock step.
    parameters_[index].tensor.unsafeGetTensorImpl()->bump_version();
  }
}

void AdoptedOptimizer::retract(const std::vector<int>& updated) {
  counts_stale_ = true;
  for (const int index : updated) set_count(parameters_[index], parameters_[index].count - 1);
}

bool AdoptedOptimizer::roll_back() {
  counts_stale_ = stock_->refresh() || counts_stale_;
  for (Parameter& parameter : parameters_) set_count(parameter, parameter.count);
  bool changed = false;
  for (size_t group = 0; group < settings_.size(); ++group) {
    changed = changed || stock_->settings(group) != settings_[group];
    stock_->set_rate(group, settings_[group].at[device::Settings::rate]);
  }
  return changed;
}

}  // namespace stepgraph
