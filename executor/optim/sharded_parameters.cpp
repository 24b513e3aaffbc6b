#include "stepgraph/executor/optim/sharded_parameters.h"

#include <unordered_map>

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <torch/nn/module.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/executor/optim/adopted.h"
#include "stepgraph/executor/optim/data_parallel.h"
#include "stepgraph/executor/optim/guard.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/text.h"

namespace stepgraph {

ShardedParameters::ShardedParameters(std::shared_ptr<Communicator> communicator,
                                     const ShardOptions& options)
    : shards_(std::move(communicator)), options_(options) {
  if (!shards_.communicator()) throw InputError("ShardedParameters needs a communicator.");
  if (options.reduction != Reduction::average && options.reduction != Reduction::sum) {
    throw InputError(fmt::format("Gradients cannot be reduced by {}. Choose an average or a sum.",
                                 name_of(options.reduction)));
  }
}

ShardedParameters::ShardedParameters(const torch::nn::Module& model,
                                     std::shared_ptr<Communicator> communicator,
                                     const ShardOptions& options)
    : ShardedParameters(std::move(communicator), options) {
  for (const at::Tensor& parameter : distinct(model.parameters())) add(parameter);
  Communicator& group = *shards_.communicator();
  const std::vector<at::Tensor> buffers = buffers_to_replicate(model.buffers(), group.device());
  if (!buffers.empty()) group.broadcast(buffers, 0).synchronize();
}

void ShardedParameters::add(const at::Tensor& parameter) {
  if (!parameter.defined()) return;  // libtorch lists a missing bias so
  Communicator& communicator = *shards_.communicator();
  if (find_sharded(parameter)) throw InputError("This parameter is sharded already.");
  if (!parameter.is_leaf() || parameter.device() != communicator.device() ||
      parameter.layout() != at::kStrided || !parameter.is_non_overlapping_and_dense()) {
    throw InputError(fmt::format(
        "The parameter of shape {} is not a dense leaf on {}, so it cannot be sharded. Move the "
        "model there first.",
        format_shape(parameter.sizes()), communicator.device().str()));
  }
  const c10::NoGradGuard no_grad;
  communicator.broadcast(parameter, 0).synchronize();
  parameters_.push_back(shard_in_place(parameter, shards_, options_));
  UpdateGuard::follow(communicator, parameter);
}

at::Tensor ShardedParameters::gathered(const torch::nn::Module& block,
                                       const std::function<at::Tensor()>& forward,
                                       std::optional<at::ScalarType> type) {
  const auto use = [&](const at::Tensor& parameter) { return Use{parameter, type}; };
  return gathered(mapped(block.parameters(), use), [&] { return std::vector{forward()}; })[0];
}

std::vector<at::Tensor> ShardedParameters::gathered(
    const std::vector<Use>& uses, const std::function<std::vector<at::Tensor>()>& forward) {
  std::vector<Gathering::Wanted> wanted;
  std::unordered_map<const ParameterShard*, size_t> places;
  for (const auto& [tensor, asked] : uses) {
    const std::shared_ptr<ParameterShard> parameter = find_sharded(tensor);
    if (!parameter || parameter->is_whole) continue;
    if (parameter->shards.communicator() != shards_.communicator())
      throw InputError("This parameter is sharded over other ranks. Gather it through those.");
    const at::ScalarType own = tensor.scalar_type();
    const at::ScalarType type = tensor.is_floating_point() ? asked.value_or(own) : own;
    const auto [place, is_new] = places.try_emplace(parameter.get(), wanted.size());
    if (is_new) wanted.push_back({parameter, type});
    if (wanted[place->second].type != type) wanted[place->second].type = own;
  }
  if (wanted.empty()) return forward();
  const auto gathering = std::make_shared<Gathering>(wanted);
  std::vector<at::Tensor> outputs = gathering->run(forward);
  if (c10::GradMode::is_enabled()) gathering->follow(std::exchange(last_, gathering));
  return outputs;
}

void ShardedParameters::gather_state(torch::optim::Optimizer& optimizer) {
  const std::shared_ptr<AdoptedOptimizer> adopted = AdoptedOptimizer::of(optimizer);
  adopted->allocate();
  adopted->gather_state();
}

}  // namespace stepgraph
