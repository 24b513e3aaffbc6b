#pragma once

#include <memory>

#include <ATen/core/Tensor.h>

#include "stepgraph/executor/optim/update.h"

namespace torch::nn {
class Module;
}

namespace stepgraph {

class AdoptedOptimizer;
class Communicator;

struct AverageOptions {
  /// One number on the device: this rank's count of real rows. With 0, its gradients are ignored.
  at::Tensor weight;
  /// The gradients travel, and are added, as bfloat16.
  bool bf16 = false;
  /// The model's, which start as the first rank's beside the parameters.
  std::vector<at::Tensor> buffers;
};

/// Replaces each gradient with its mean over the ranks, eagerly or in a step, without a wait for
/// the GPU. A compiled step reduces in buckets, beside the rest of backward. Compiling it with an
/// example gives all ranks the first one's `parameters`. It leaves out ShardedParameters.
void average_gradients(at::TensorList parameters, Communicator& communicator,
                       const AverageOptions& options = {});

/// The same with a model's parameters and buffers.
void average_gradients(const torch::nn::Module& model, Communicator& communicator,
                       AverageOptions options = {});

/// The sum behind it, for gradients that are already scaled, and for `more` tensors beside them. An
/// abort calls off these parameters' updates.
void sum_gradients(at::TensorList parameters, Communicator& communicator,
                   const AverageOptions& options = {}, at::TensorList more = {});

/// Those of a model's buffers that a broadcast on `device` can write.
std::vector<at::Tensor> buffers_to_replicate(const std::vector<at::Tensor>& buffers,
                                             c10::Device device);

/// While it lives, those make buckets of at most so many bytes on this thread.
class BucketLimit {
 public:
  explicit BucketLimit(int64_t bytes);
  ~BucketLimit();
  BucketLimit(const BucketLimit&) = delete;
  BucketLimit& operator=(const BucketLimit&) = delete;

 private:
  int64_t outer_;
};

/// While it or an executor of the optimizer lives, each rank keeps about 1/N of the moments,
/// updates that share of the weights, and gathers the rest. Make it before compiling.
class Sharding {
 public:
  Sharding(torch::optim::Optimizer& optimizer, std::shared_ptr<Communicator> communicator);
  Sharding(std::shared_ptr<AdoptedOptimizer> optimizer, std::shared_ptr<Communicator> communicator);

  /// Gives the optimizer whole moments on every rank, as torch::save or its own `step()` want
  /// them. All ranks call it together. The next update takes its share back.
  void gather_state() const;

 private:
  std::shared_ptr<AdoptedOptimizer> optimizer_;
};

}  // namespace stepgraph
