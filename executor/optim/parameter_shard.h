// Which parameters hold only this rank's shard, for the code that has to treat those differently.
#pragma once

#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/executor/optim/shards.h"

namespace stepgraph {

struct ParameterShard {
  at::Tensor tensor;
  at::Tensor like;  ///< the whole one's sizes and strides, on the meta device
  Shards shards;
  bool is_whole = false;  ///< for now, in a Gathering
};

/// Gives the tensor this rank's shard in place of its values. It is known for as long as the result
/// lives.
std::shared_ptr<ParameterShard> shard_in_place(const at::Tensor& parameter, const Shards& shards);
/// Null for any other tensor.
std::shared_ptr<ParameterShard> find_sharded(const at::Tensor& parameter);

std::vector<at::Tensor> without_sharded(at::TensorList parameters);

/// Tensors whose norm is that of these parameters' whole gradients. If any is sharded, all ranks
/// ask together.
std::vector<at::Tensor> terms_of_norm(at::TensorList parameters);

}  // namespace stepgraph
