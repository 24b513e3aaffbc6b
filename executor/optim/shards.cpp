#include "stepgraph/executor/optim/shards.h"

#include <ATen/ATen.h>

#include "stepgraph/collectives/communicator.h"

namespace stepgraph {

Shard Shards::shard_of(const at::Tensor& tensor) const {
  if (!communicator_) return {};
  return Shard::of(tensor.numel(), communicator_->rank(), communicator_->size());
}

std::vector<int64_t> Shards::own_sizes(const at::Tensor& like) const {
  const Shard shard = shard_of(like);
  return shard.count > 0 ? std::vector{shard.count + shard.tail_count} : like.sizes().vec();
}

at::Tensor Shards::zero_moment(const at::Tensor& parameter) const {
  return split(parameter) ? at::zeros(own_sizes(parameter), parameter.options())
                          : at::zeros_like(parameter);
}

at::Tensor Shards::own(const at::Tensor& whole, const at::Tensor& like) const {
  return split(like) ? at::cat(pieces(laid_out_like(like, whole.options()).copy_(whole))) : whole;
}

at::Tensor Shards::whole(const at::Tensor& own, const at::Tensor& like) const {
  if (!split(like)) return own;
  at::Tensor whole = laid_out_like(like, own.options());
  place(own, whole);
  gather({whole}).wait();
  return whole;
}

Shards::Pieces Shards::pieces(const at::Tensor& dense) const {
  if (!communicator_) return {dense};
  const Shard shard = shard_of(dense);
  const at::Tensor flat = flat_view(dense.detach());
  if (shard.count == 0) return {dense, flat.narrow(0, 0, 0)};
  return {flat.narrow(0, shard.first, shard.count),
          flat.narrow(0, shard.tail_first, shard.tail_count)};
}

Shards::Pieces Shards::pieces_of_own(const at::Tensor& own, const at::Tensor& like) const {
  const Shard shard = shard_of(like);
  if (shard.count == 0) return pieces(own);
  return {own.narrow(0, 0, shard.count), own.narrow(0, shard.count, shard.tail_count)};
}

void Shards::place(const at::Tensor& own, const at::Tensor& dense) const {
  const Pieces to = pieces(dense);
  const Pieces from = pieces_of_own(own, dense);
  for (size_t i = 0; i < to.size(); ++i) {
    if (to[i].numel() > 0) to[i].copy_(from[i]);
  }
}

Work Shards::gather(const std::vector<at::Tensor>& dense) const {
  Coalesced group;
  for (const at::Tensor& tensor : dense) {
    if (!split(tensor)) continue;
    group.all_gather(flat_view(tensor.detach()).narrow(0, 0, shard_of(tensor).tail_first),
                     pieces(tensor)[0]);
  }
  return group.operation().transfers.empty() ? Work() : communicator_->run(group);
}

at::Tensor laid_out_like(const at::Tensor& like, const at::TensorOptions& options) {
  return at::empty_strided(like.sizes(), like.strides(), options);
}

}  // namespace stepgraph
