#include "stepgraph/executor/optim/gathering.h"

#include <algorithm>
#include <utility>

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/collectives/engine/completion.h"
#include "stepgraph/graphs/record/storage_calls.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/scope.h"
#include "stepgraph/torch_compat/autograd.h"

namespace stepgraph {
namespace {

using torch::autograd::AutogradContext;
using Tensors = Gathering::Tensors;

constexpr const char* scope_name = "shards";

thread_local std::vector<std::weak_ptr<Gathering>> in_backward;

struct Holder final : torch::CustomClassHolder {
  explicit Holder(Gathering& held) : gathering(held.shared_from_this()) {}
  std::shared_ptr<Gathering> gathering;
};

void hold(AutogradContext* context, Gathering& gathering) {
  context->set_materialize_grads(false);
  context->saved_data["held"] = c10::IValue::make_capsule(c10::make_intrusive<Holder>(gathering));
}

Gathering& held_by(AutogradContext* context) {
  return *static_cast<Holder&>(*context->saved_data["held"].toCapsule()).gathering;
}

// Backward runs a device's nodes from the newest to the oldest. So Leave comes before all that the
// forward made, and Enter after it. A token from one to the other puts Enter into the graph even if
// all weights are frozen.

// From the trainable shards and a seed for the token, to the whole weights and the token.
struct Enter : torch::autograd::Function<Enter> {
  static Tensors forward(AutogradContext* context, at::TensorList leaves, Gathering* gathering) {
    hold(context, *gathering);
    Tensors outputs = gathering->trainable_weights();
    outputs.push_back(leaves.back().detach());
    return outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    Tensors own = held_by(context).end_backward(gradients);
    own.resize(gradients.size() + 1);
    return own;
  }
};

// From the outputs and the token to the outputs. The parameters come through a function, since
// autograd would take a list for more inputs.
struct Leave : torch::autograd::Function<Leave> {
  static Tensors forward(AutogradContext* context, at::TensorList outputs, Gathering* gathering,
                         const std::function<Tensors()>& parameters) {
    hold(context, *gathering);
    context->save_for_backward(parameters());
    return mapped(outputs.slice(0, outputs.size() - 1), &at::Tensor::detach);
  }

  static Tensors backward(AutogradContext* context, Tensors gradients) {
    held_by(context).end_later_ones();
    context->get_saved_variables();  // which throws if one has been updated since
    held_by(context).begin_backward();
    gradients.resize(gradients.size() + 3);
    return gradients;
  }
};

}  // namespace

Gathering::Gathering(const std::vector<Wanted>& wanted)
    : stream_(current_stream(wanted[0].parameter->tensor.device())) {
  const c10::InferenceMode has_versions(false);
  const Scope scope(scope_name);
  for (const auto& [parameter, type] : wanted) {
    const at::Tensor& tensor = parameter->tensor;
    if (tensor.sizes() != parameter->shards.own_sizes(parameter->like)) {
      throw InputError(
          "A sharded parameter has been given other data, as by torch::load. Load it before it is "
          "sharded.");
    }
    weights_.push_back({parameter, tensor.detach(),
                        laid_out_like(parameter->like, tensor.options().dtype(type)),
                        tensor.requires_grad()});
  }
  start_gather();
}

Gathering::~Gathering() {
  make_shards();  // after an exception
}

Tensors Gathering::parameters(bool only_trainable) const {
  Tensors tensors;
  for (const Weight& weight : weights_) {
    if (weight.is_trainable || !only_trainable) tensors.push_back(weight.parameter->tensor);
  }
  return tensors;
}

Tensors Gathering::trainable_weights() const {
  Tensors tensors;
  for (const Weight& weight : weights_) {
    if (weight.is_trainable) tensors.push_back(weight.whole.variable_data());
  }
  return tensors;
}

void Gathering::start_gather() {
  const c10::NoGradGuard no_grad;
  for (const Weight& weight : weights_) shards().place(weight.shard, weight.whole);
  gather_ = shards().gather(mapped(weights_, &Weight::whole));
}

void Gathering::gather_again() {
  if (std::exchange(has_memory_, true)) return;
  const c10::StreamGuard on_stream(stream_);
  for (const Weight& weight : weights_) allocate_storage(weight.whole);
  start_gather();
  at_end_of_backward([self = shared_from_this()] { self->release(); });  // if Enter is left out
}

void Gathering::make_whole() {
  std::exchange(gather_, {}).wait();
  is_whole_ = true;
  for (Weight& weight : weights_) {
    weight.version.set_version(0);
    weight.parameter->is_whole = true;
    weight.parameter->tensor.set_data(weight.whole);
    weight.parameter->tensor.unsafeGetTensorImpl()->set_version_counter(weight.version);
  }
}

void Gathering::make_shards() {
  if (!std::exchange(is_whole_, false)) return;
  for (const Weight& weight : weights_) {
    const at::Tensor& tensor = weight.parameter->tensor;
    if (weight.is_trainable) take_history_from(tensor);
    tensor.set_data(weight.shard);
    tensor.unsafeGetTensorImpl()->set_version_counter(
        weight.shard.unsafeGetTensorImpl()->version_counter());
    weight.parameter->is_whole = false;
  }
}

void Gathering::release() {
  make_shards();
  if (!std::exchange(has_memory_, false)) return;
  const c10::StreamGuard on_stream(stream_);
  std::exchange(gather_, {}).wait();
  for (Weight& weight : weights_) {
    free_storage(weight.whole);
    weight.version.bump();
  }
}

// Returns the token last, or nothing without grad mode.
Tensors Gathering::enter() {
  if (!c10::GradMode::is_enabled()) return {};
  const Scope scope(scope_name);
  Tensors leaves = parameters(true);
  leaves.push_back(at::empty({0}, weights_[0].shard.options().dtype(at::kFloat)).requires_grad_());
  Tensors entered = Enter::apply(at::TensorList(leaves), this);
  node_ = last_node_of(entered.back());
  first_node_ = last_made_node();
  return entered;
}

Tensors Gathering::leave(Tensors outputs, const at::Tensor& token) {
  const auto has_history = [](const at::Tensor& one) {
    return one.defined() && one.requires_grad();
  };
  Tensors passing;
  std::ranges::copy_if(outputs, std::back_inserter(passing), has_history);
  if (passing.empty() || !token.defined()) return outputs;
  const Scope scope(scope_name);
  passing.push_back(token);
  passing = Leave::apply(at::TensorList(passing), this,
                         std::function<Tensors()>([&] { return parameters(false); }));
  last_node_ = last_made_node();
  for (auto passed = passing.begin(); at::Tensor& output : outputs) {
    if (has_history(output)) output = *passed++;
  }
  release();
  return outputs;
}

Tensors Gathering::run(const std::function<Tensors()>& forward) {
  const Tensors entered = enter();
  const Tensors trainable = entered.empty() ? Tensors() : parameters(true);
  make_whole();
  for (size_t i = 0; i < trainable.size(); ++i) give_history_of(entered[i], trainable[i]);
  Tensors outputs;
  try {
    outputs = forward();
    for (const Weight& weight : weights_) {
      if (weight.version.current_version() != 0 ||
          !weight.parameter->tensor.is_alias_of(weight.whole)) {
        throw InputError(
            "A parameter was changed while it was gathered, and its shard does not get that "
            "change. Load or set it before it is sharded.");
      }
      for (at::Tensor& output : outputs) {
        if (output.defined() && output.has_storage() && output.is_alias_of(weight.whole))
          output = output.clone();
      }
    }
  } catch (...) {
    make_shards();
    throw;
  }
  make_shards();
  return leave(std::move(outputs), entered.empty() ? at::Tensor() : entered.back());
}

void Gathering::end_later_ones() const {
  std::erase_if(in_backward, [&](const std::weak_ptr<Gathering>& each) {
    const std::shared_ptr<Gathering> other = each.lock();
    if (other && other->first_node_ > last_node_ && is_in_this_backward(other->node_))
      other->release();
    return !other || !other->is_whole_;
  });
}

void Gathering::begin_backward() {
  if (c10::GradMode::is_enabled()) {
    throw InputError(
        "A backward with create_graph would keep sharded parameters whole. Leave this block's "
        "parameters out of the ShardedParameters.");
  }
  gather_again();
  const std::shared_ptr<Gathering> next = previous_.lock();
  if (next && is_in_this_backward(next->node_)) next->gather_again();
  make_whole();
  in_backward.push_back(weak_from_this());
  // Autograd refuses a saved tensor that has lost its history.
  for (const at::Tensor& tensor : parameters(true)) give_spent_history(tensor, scope_name);
}

Tensors Gathering::end_backward(const Tensors& gradients) {
  release();
  const ShardOptions& options = weights_[0].parameter->options;
  Communicator& communicator = *shards().communicator();
  Tensors own;
  Coalesced group;
  for (const Weight& weight : weights_) {
    if (!weight.is_trainable) continue;
    const at::Tensor& gradient = gradients[own.size()];
    at::Tensor& summed = own.emplace_back();
    if (!gradient.defined() && options.ranks_use_alike) continue;
    summed = laid_out_like(weight.whole, weight.shard.options());
    gradient.defined() ? summed.copy_(gradient.to_dense()) : summed.zero_();
    if (options.reduction == Reduction::average) summed.div_(communicator.size());
    group.all_reduce(summed);
    if (!shards().split(summed)) weight.parameter->reduced.push_back(summed);
  }
  Operation operation = group.operation();
  operation.sharded = true;
  operation.bf16 = options.bf16;
  if (!operation.transfers.empty()) communicator.run(Coalesced(std::move(operation))).wait();
  for (at::Tensor& summed : own) {
    if (summed.defined() && shards().split(summed)) summed = at::cat(shards().pieces(summed));
  }
  at_end_of_backward([self = shared_from_this()] {
    for (const Weight& weight : self->weights_) weight.parameter->reduced.clear();
  });
  return own;
}

}  // namespace stepgraph
