#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/collectives/common/reduction.h"
#include "stepgraph/collectives/operations/kind.h"
#include "stepgraph/executor/common/named_tensor.h"
#include "stepgraph/graphs/plan/topology.h"
#include "stepgraph/trainer/data/field.h"
#include "stepgraph/trainer/layers/outline.h"
#include "stepgraph/trainer/stepfile/step_file.h"

namespace stepgraph {

class ShardedParameters;

namespace layers {
struct Network;
}

/// A collective as a layer. The ranks' parts lie along the first dimension.
struct LayerCollective {
  OperationKind kind = OperationKind::all_reduce;
  Reduction reduction = Reduction::sum;
  int root = 0;
};

struct ModelOptions {
  at::Device device = at::kCPU;
  int ranks = 1;
  /// What the collective layers call. It is differentiable. Empty for one rank.
  std::function<at::Tensor(const at::Tensor&, const LayerCollective&)> collective;
  /// If set, it gets each parameter as that is made, and `forward` gathers them.
  std::shared_ptr<ShardedParameters> shards;
};

struct ParameterGroup {
  GroupSettings settings;
  std::vector<NamedTensor> parameters;
};

/// What a model's layers say of themselves as they are built.
struct Traits {
  bool kinks = false;  ///< a rounding error can flip a gradient, as at a ReLU or a max-pool
  bool dropout = false;
  bool batch_norm = false;
  // The first layer, if any, that cannot take every batch.
  std::optional<Location> needs_two_rows_in_training;
  std::optional<Location> needs_same_rows_on_all_ranks;
};

/// An entry of the state dict.
struct WeightShape {
  std::string name;
  std::vector<int64_t> shape;
  std::string owner;  ///< its own name, or that of the weight that it is tied to
};

struct ModelSummary {
  int64_t layers = 0;      ///< with `repeat` written out
  int64_t parameters = 0;  ///< numbers, with tied weights counted once
  int64_t trainable = 0;
  std::vector<int64_t> output_shape;  ///< of one row
  /// The output's width under cross-entropy. A CSV's labels are not checked against it here:
  /// Dataset::check_labels does that, and can name the line.
  std::optional<int64_t> classes;
  Traits traits;
  std::vector<WeightShape> weights;
  Outline outline;
  std::map<std::string, std::string> kinds;  ///< of the layers, by their paths
  StreamOptions streams;  ///< the file's, with what the layers' `stream:` and `after:` add
};

/// Makes every check that Model's constructor makes, and allocates no weights.
ModelSummary check_model(const StepFile& file, const BatchLayout& layout, int ranks = 1);

/// The layers and the loss of a step file, with their weights.
class Model {
 public:
  /// Draws the weights from torch's default CPU generator, as PyTorch's modules would, and moves
  /// them to the device. Throws InputError for a model that does not fit together.
  Model(const StepFile& file, const BatchLayout& layout, ModelOptions options = {});
  ~Model();
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;

  /// `inputs` are those of the BatchLayout, without the target. Each layer runs in a Scope that is
  /// its dotted path. It reads nothing back to the host and keeps no state there.
  at::Tensor forward(std::span<const at::Tensor> inputs, bool training) const;

  /// From now on `forward` takes its inputs as `layout` lists them, where input i is the one that
  /// was at `order[i]`. The model is then the one that `layout` would have made, with its weights.
  void reorder_inputs(const StepFile& file, const BatchLayout& layout,
                      const std::vector<size_t>& order);

  /// The mean loss, in the Scope `loss`.
  at::Tensor loss(const at::Tensor& output, const at::Tensor& target) const;

  /// Whether the loss is cross-entropy, binary or not.
  bool is_classifier() const { return loss_ && loss_->kind != LossSpec::Kind::squared_error; }
  /// How many of the target's elements a classifier predicts, as an int64 scalar on the device.
  at::Tensor correct(const at::Tensor& output, const at::Tensor& target) const;

  /// Leaves, with tied weights once. Frozen ones are here too, and do not require gradients.
  std::vector<NamedTensor> named_parameters() const;
  std::vector<NamedTensor> named_buffers() const;
  /// Batch norm's running means and variances.
  std::vector<at::Tensor> statistics() const;
  /// Parameters and buffers, with a tied weight under each of its names. A sharded one is this
  /// rank's shard.
  std::vector<NamedTensor> state_dict() const;

  /// The parameters that are not frozen: the file's groups in order, then the rest, if any, with
  /// the optimizer's defaults. Empty without an optimizer.
  std::vector<ParameterGroup> parameter_groups() const;

  const ModelSummary& summary() const { return summary_; }

  /// In place. Outputs past the last of them get 1.
  void set_class_weights(const std::vector<double>& weights) const;
  void set_dropout(bool enabled) { dropout_ = enabled; }

  /// Replaces the floating-point parameters and buffers with converted ones: list them again.
  void to(at::ScalarType type);

 private:
  ModelOptions options_;
  std::vector<size_t> inputs_;  // for each, where the layers that name it look for it
  std::optional<LossSpec> loss_;
  std::optional<OptimizerSpec> optimizer_;
  std::unique_ptr<layers::Network> network_;
  ModelSummary summary_;
  std::optional<at::Tensor> pos_weight_;
  at::Tensor class_weights_;
  bool dropout_ = true;
};

}  // namespace stepgraph
