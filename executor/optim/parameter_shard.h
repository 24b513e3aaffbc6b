// Which parameters hold only this rank's shard, for the code that has to treat those differently.
#pragma once

#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/collectives/common/reduction.h"
#include "stepgraph/executor/optim/shards.h"

namespace stepgraph {

struct ShardOptions {
  /// Of the ranks' gradients: their average, or their sum.
  Reduction reduction = Reduction::average;
  /// The gradients travel, and are added, as bfloat16.
  bool bf16 = false;
  /// All ranks use the same parameters of a block. One that is unused then gets no gradient, where
  /// it would otherwise get zeros.
  bool ranks_use_alike = false;
};

struct ParameterShard {
  at::Tensor tensor;
  at::Tensor like;  ///< the whole one's sizes and strides, on the meta device
  Shards shards;
  ShardOptions options;
  bool is_whole = false;  ///< for now, in a Gathering
  /// If it is not split: the gradients that this backward has reduced for it so far.
  std::vector<at::Tensor> reduced;
};

/// Gives the tensor this rank's shard in place of its values. It is known for as long as the result
/// lives.
std::shared_ptr<ParameterShard> shard_in_place(const at::Tensor& parameter, const Shards& shards,
                                               const ShardOptions& options);
/// Null for any other tensor.
std::shared_ptr<ParameterShard> find_sharded(const at::Tensor& parameter);

std::vector<at::Tensor> without_sharded(at::TensorList parameters);

// For a parameter itself, its gradient or a moment. They change nothing where it is not sharded.

/// All ranks ask together.
at::Tensor whole_of(const at::Tensor& shard, const at::Tensor& parameter);
at::Tensor shard_of(const at::Tensor& whole, const at::Tensor& parameter);
std::vector<int64_t> whole_sizes(const at::Tensor& parameter);

/// Tensors whose norm is that of these parameters' whole gradients. If any is sharded, all ranks
/// ask together.
std::vector<at::Tensor> terms_of_norm(at::TensorList parameters);

}  // namespace stepgraph
