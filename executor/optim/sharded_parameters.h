#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/executor/optim/gathering.h"
#include "stepgraph/executor/optim/update.h"

namespace torch::nn {
class Module;
}

namespace stepgraph {

/// Each rank keeps about 1/N of each parameter, and so of its gradient and its moments. A block's
/// weights are whole only while its forward or its backward runs. All ranks make the same calls.
class ShardedParameters {
 public:
  explicit ShardedParameters(std::shared_ptr<Communicator> communicator,
                             const ShardOptions& options = {});
  /// Adds all of the model's parameters, and gives it the first rank's buffers.
  ShardedParameters(const torch::nn::Module& model, std::shared_ptr<Communicator> communicator,
                    const ShardOptions& options = {});

  /// From now on the tensor is this rank's shard of the first rank's values. Add it before its
  /// first update.
  void add(const at::Tensor& parameter);

  /// Runs `forward` with the block's parameters whole, in `type` if there is one. Backward gathers
  /// them again, and reduces their gradients. Inside, other blocks may be gathered.
  at::Tensor gathered(const torch::nn::Module& block, const std::function<at::Tensor()>& forward,
                      std::optional<at::ScalarType> type = {});

  struct Use {
    at::Tensor parameter;
    std::optional<at::ScalarType> type;
  };
  /// The same for any parameters. `forward` returns every tensor that a gradient comes back
  /// through.
  std::vector<at::Tensor> gathered(const std::vector<Use>& uses,
                                   const std::function<std::vector<at::Tensor>()>& forward);

  /// Gives the optimizer whole moments on every rank, as torch::save wants them. All ranks call it
  /// together. The next `update` takes this rank's share back, also of a state that was loaded.
  static void gather_state(torch::optim::Optimizer& optimizer);

 private:
  Shards shards_;
  ShardOptions options_;
  std::vector<std::shared_ptr<ParameterShard>> parameters_;
  std::weak_ptr<Gathering> last_;
};

}  // namespace stepgraph
