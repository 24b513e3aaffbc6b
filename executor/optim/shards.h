#pragma once

#include <array>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/collectives/engine/work.h"
#include "stepgraph/collectives/operations/shard.h"

namespace stepgraph {

class Communicator;

/// Which elements of a tensor this rank keeps. What it keeps of one that is split is a vector: its
/// part, then the tail that all ranks have. Any other it keeps as it is.
///
/// `like` has the sizes and strides of the whole tensor, and needs no values.
class Shards {
 public:
  /// The part, or all of a tensor that is not split, and the tail, which may be empty.
  using Pieces = std::array<at::Tensor, 2>;

  /// Without a communicator nothing is split.
  explicit Shards(std::shared_ptr<Communicator> communicator = nullptr)
      : communicator_(std::move(communicator)) {}

  const std::shared_ptr<Communicator>& communicator() const { return communicator_; }
  bool split(const at::Tensor& like) const { return shard_of(like).count > 0; }

  std::vector<int64_t> own_sizes(const at::Tensor& like) const;
  at::Tensor zero_moment(const at::Tensor& parameter) const;
  /// What this rank keeps of a tensor with those sizes.
  at::Tensor own(const at::Tensor& whole, const at::Tensor& like) const;
  /// The reverse, which all ranks ask for together.
  at::Tensor whole(const at::Tensor& own, const at::Tensor& like) const;

  /// Of a whole tensor, in the order of its memory.
  Pieces pieces(const at::Tensor& dense) const;
  Pieces pieces_of_own(const at::Tensor& own, const at::Tensor& like) const;
  /// Copies what this rank keeps to its places in the whole tensor.
  void place(const at::Tensor& own, const at::Tensor& dense) const;

  /// Hands each rank's parts of these tensors to all the others.
  [[nodiscard]] Work gather(const std::vector<at::Tensor>& dense) const;

 private:
  Shard shard_of(const at::Tensor& tensor) const;

  std::shared_ptr<Communicator> communicator_;
};

/// A new tensor with the sizes and strides of `like`.
at::Tensor laid_out_like(const at::Tensor& like, const at::TensorOptions& options);

}  // namespace stepgraph
