// One use of some sharded parameters, from forward to backward.
//
// A module reaches its weights through its own tensors, and autograd saves those very tensors. So
// each of them takes the whole weight's data, history and version while it is used, and its shard's
// again afterwards. In between the whole weight has no memory.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "stepgraph/executor/optim/parameter_shard.h"

namespace stepgraph {

class Gathering : public std::enable_shared_from_this<Gathering> {
 public:
  using Tensors = std::vector<at::Tensor>;
  struct Wanted {
    std::shared_ptr<ParameterShard> parameter;
    at::ScalarType type;
  };

  /// The parameters have one communicator and the same options. There is at least one, and none is
  /// whole.
  explicit Gathering(const std::vector<Wanted>& wanted);
  ~Gathering();
  Gathering(const Gathering&) = delete;
  Gathering& operator=(const Gathering&) = delete;

  /// Runs `forward` on the whole weights, once.
  Tensors run(const std::function<Tensors()>& forward);
  /// Backward starts to gather for that one, which ran before, when it gets to this one.
  void follow(std::weak_ptr<Gathering> previous) { previous_ = std::move(previous); }

  // For autograd's nodes.
  Tensors trainable_weights() const;
  /// Ends the backward of those that ran after it, since a partial one may leave out their last
  /// node.
  void end_later_ones() const;
  void begin_backward();
  /// Takes the gradients of the trainable weights, and returns those of their shards.
  Tensors end_backward(const Tensors& gradients);

 private:
  struct Weight {
    std::shared_ptr<ParameterShard> parameter;
    at::Tensor shard;
    at::Tensor whole;
    bool is_trainable = false;
    /// The parameter's while it is whole. It moves on while there is no memory, so that autograd
    /// refuses what it has saved.
    c10::VariableVersion version{0};
  };

  const Shards& shards() const { return weights_[0].parameter->shards; }
  Tensors parameters(bool only_trainable) const;
  Tensors enter();
  Tensors leave(Tensors outputs, const at::Tensor& token);
  void start_gather();
  void gather_again();
  void make_whole();
  void make_shards();
  void release();

  std::vector<Weight> weights_;
  c10::Stream stream_;  // on which its memory is allocated, used and freed
  std::weak_ptr<Gathering> previous_;
  const void* node_ = nullptr;  // the one that ends its backward, and keeps this alive
  uint64_t first_node_ = 0;     // the sequence numbers of that one, and of the one that begins it
  uint64_t last_node_ = 0;
  Work gather_;
  bool has_memory_ = true;
  bool is_whole_ = false;
};

}  // namespace stepgraph
