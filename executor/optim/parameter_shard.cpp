#include "stepgraph/executor/optim/parameter_shard.h"

#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/executor/optim/operators.h"
#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph {
namespace {

std::mutex known_mutex;
std::unordered_map<const c10::TensorImpl*, std::weak_ptr<ParameterShard>> known;

// A parameter that is not split can also be used outside a Gathering, and that share of its
// gradient has yet to be reduced.
at::Tensor with_the_rest_reduced(const at::Tensor& gradient, ParameterShard& parameter) {
  const std::vector<at::Tensor> reduced = std::exchange(parameter.reduced, {});
  if (!gradient.defined() || (reduced.size() == 1 && reduced[0].is_same(gradient))) return gradient;
  at::Tensor known = at::zeros_like(parameter.tensor);
  for (const at::Tensor& each : reduced) known.add_(each);
  at::Tensor rest = at::zeros_like(known).add_(gradient).sub_(known);
  parameter.shards.communicator()->all_reduce(rest, parameter.options.reduction).wait();
  return rest.add_(known);
}

void reduce_the_rest(const std::shared_ptr<ParameterShard>& parameter) {
  const at::Tensor& tensor = parameter->tensor;
  const bool was_trainable = tensor.requires_grad();
  tensor.requires_grad_().register_hook(
      [weak = std::weak_ptr(parameter)](const at::Tensor& gradient) {
        const std::shared_ptr<ParameterShard> alive = weak.lock();
        return alive ? with_the_rest_reduced(gradient, *alive) : gradient;
      });
  tensor.requires_grad_(was_trainable);
}

}  // namespace

std::shared_ptr<ParameterShard> shard_in_place(const at::Tensor& parameter, const Shards& shards,
                                               const ShardOptions& options) {
  auto made = std::make_shared<ParameterShard>(
      parameter, laid_out_like(parameter, at::device(at::kMeta)), shards, options);
  if (!shards.split(parameter) && parameter.is_floating_point()) reduce_the_rest(made);
  parameter.set_data(shards.own(parameter.detach(), made->like));
  parameter.mutable_grad().reset();
  const std::scoped_lock lock(known_mutex);
  known[parameter.unsafeGetTensorImpl()] = made;
  return made;
}

std::shared_ptr<ParameterShard> find_sharded(const at::Tensor& parameter) {
  const std::scoped_lock lock(known_mutex);
  const auto found = known.find(parameter.unsafeGetTensorImpl());
  return found != known.end() ? found->second.lock() : nullptr;
}

std::vector<at::Tensor> without_sharded(at::TensorList parameters) {
  std::vector<at::Tensor> rest = parameters.vec();
  std::erase_if(rest, [](const at::Tensor& each) { return find_sharded(each) != nullptr; });
  return rest;
}

at::Tensor whole_of(const at::Tensor& shard, const at::Tensor& parameter) {
  const c10::NoGradGuard no_grad;
  const std::shared_ptr<ParameterShard> sharded = find_sharded(parameter);
  return sharded ? sharded->shards.whole(shard, sharded->like) : shard;
}

at::Tensor shard_of(const at::Tensor& whole, const at::Tensor& parameter) {
  const c10::NoGradGuard no_grad;
  const std::shared_ptr<ParameterShard> sharded = find_sharded(parameter);
  return sharded ? sharded->shards.own(whole, sharded->like) : whole;
}

std::vector<int64_t> whole_sizes(const at::Tensor& parameter) {
  const std::shared_ptr<ParameterShard> sharded = find_sharded(parameter);
  return (sharded ? sharded->like : parameter).sizes().vec();
}

std::vector<at::Tensor> terms_of_norm(at::TensorList parameters) {
  std::vector<at::Tensor> terms;
  std::map<int64_t, std::vector<at::Tensor>> parts;  // by communicator
  for (const at::Tensor& parameter : distinct(parameters.vec())) {
    if (!parameter.grad().defined()) continue;
    const std::shared_ptr<ParameterShard> sharded = find_sharded(parameter);
    if (!sharded || !sharded->shards.split(sharded->like)) {
      terms.push_back(parameter.grad());
      continue;
    }
    const auto [part, tail] = sharded->shards.pieces_of_own(parameter.grad(), sharded->like);
    parts[sharded->shards.communicator()->id()].push_back(part);
    if (tail.numel() > 0) terms.push_back(tail);
  }
  for (const auto& [communicator, own] : parts) {
    const at::Tensor squares = operators::sum_squares(own);
    Communicator::find(communicator)->all_reduce(squares).wait();
    terms.push_back(squares.sqrt());
  }
  return terms;
}

}  // namespace stepgraph
