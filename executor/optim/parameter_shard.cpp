#include "stepgraph/executor/optim/parameter_shard.h"

#include <map>
#include <mutex>
#include <unordered_map>

#include <ATen/ATen.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/executor/optim/operators.h"
#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph {
namespace {

std::mutex known_mutex;
std::unordered_map<const c10::TensorImpl*, std::weak_ptr<ParameterShard>> known;

}  // namespace

std::shared_ptr<ParameterShard> shard_in_place(const at::Tensor& parameter, const Shards& shards) {
  auto made = std::make_shared<ParameterShard>(
      parameter, laid_out_like(parameter, at::device(at::kMeta)), shards);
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
