#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/executor/optim/guard.h"
#include "stepgraph/executor/optim/shards.h"
#include "stepgraph/executor/optim/stock.h"
#include "stepgraph/executor/optim/update.h"
#include "stepgraph/graphs/run/runner.h"

namespace stepgraph {

/// A stock optimizer whose update is stepgraph's. Settings, step counts and moments are on the
/// device, at fixed addresses. The stock optimizer's state holds the same moments and mirrors the
/// counts, so either side may step, and what one saves or loads the other sees.
class AdoptedOptimizer {
 public:
  /// All executors of one optimizer share one.
  static std::shared_ptr<AdoptedOptimizer> of(torch::optim::Optimizer& optimizer);

  explicit AdoptedOptimizer(std::unique_ptr<StockOptimizer> stock);

  c10::Device device() const { return counts_.device(); }
  std::string name() const { return stock_->kind().name; }
  /// How many updates `found_inf` has called off, on the device.
  const at::Tensor& skipped() const { return skipped_; }
  /// Each once, even if the optimizer lists a tied weight twice.
  std::vector<at::Tensor> parameters() const;

  /// From now on this rank keeps and updates only its Shards. Throws InputError if it has moments.
  void shard(std::shared_ptr<Communicator> communicator);
  /// Null unless it is sharded.
  const std::shared_ptr<Communicator>& sharded_over() const { return shards_.communicator(); }
  /// Gives the stock side whole moments, until the next `pull`. All ranks call it together.
  void gather_state();

  /// A parameter's state, as checkpoints hold it. `index` counts as in `parameters`.
  struct Saved {
    at::Tensor count;
    std::vector<at::Tensor> moments;  ///< in the whole parameter's shape
  };
  /// PyTorch's.
  std::vector<std::string> moment_names(size_t index) const;
  /// Perhaps the live tensors. Call `pull` first. All ranks call it together.
  Saved saved(size_t index) const;
  /// Call `pull` afterwards.
  void restore(size_t index, const Saved& saved);

  /// Gives moments to the parameters that may get an update.
  void allocate();

  /// Takes in what has changed on the stock side. Call it before each update or replay. Returns
  /// whether a moment has moved, so that graphs have to follow it.
  bool pull();
  /// The settings that `pull` read, and where the update wants them.
  HostValue settings() const { return {device_settings_, settings_.data()}; }
  void upload_settings() const;
  /// What decoupled weight decay multiplies a parameter by in one update, with those settings.
  double shrink(size_t index) const;

  /// Makes the calls that update each parameter that has a gradient, and returns which those are.
  /// With `by_stock`, the stock optimizer's own arithmetic does it, which waits for the GPU.
  std::vector<int> issue_update(const UpdateGuard& guard, const UpdateOptions& options,
                                bool by_stock = false) const;
  /// Tells the stock side that those updates are under way.
  void push(const std::vector<int>& updated);
  /// Takes back a `push` whose updates were called off. The device's counts follow at the next
  /// `pull`.
  void retract(const std::vector<int>& updated);

  /// After updates that the device may have skipped: waits for the current stream, and gives the
  /// stock side the true step counts.
  void settle_counts();

  /// Undoes what a step did to the stock side since `pull`. Returns whether it changed settings.
  bool roll_back();

 private:
  struct Parameter {
    at::Tensor tensor;
    int group = 0;
    int64_t count = 0;
    std::vector<at::Tensor> moments;
    std::vector<at::Tensor> handles;  // on those, for the stock side
  };
  struct Rule {
    unsigned kept = 0;
    std::vector<size_t> places;  // of those moments, among the kind's
  };
  struct Batch;

  StockOptimizer::Moments placed(int64_t group, std::span<const at::Tensor> moments) const;
  at::Tensor whole_moment(const at::Tensor& own, const at::Tensor& parameter) const;
  at::Tensor own_moment(const at::Tensor& whole, const at::Tensor& parameter) const;
  void check_parameters() const;
  bool pull_state(size_t index);
  void update_by_stock(const Batch& batch) const;
  void set_count(Parameter& parameter, int64_t count);

  std::unique_ptr<StockOptimizer> stock_;
  Shards shards_;
  std::vector<const c10::TensorImpl*> listed_;  // the groups' parameters, each group ended by null
  std::vector<Parameter> parameters_;
  std::vector<Rule> rules_;  // by group
  std::vector<device::Settings> settings_;
  at::Tensor device_settings_;
  at::Tensor counts_;
  at::Tensor skipped_;
  bool counts_stale_ = false;
  mutable bool may_skip_ = false;  // some update that was issued may
  bool unsettled_ = false;
};

}  // namespace stepgraph
