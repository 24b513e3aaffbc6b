#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "stepgraph/executor/compiler/measure.h"

namespace stepgraph {

/// Builds a variant for a trial, replays it on the step's own state, and puts that back. All ranks
/// make the same calls.
class TrialRuns {
 public:
  TrialRuns(StepContext& context, Variant& variant,
            std::vector<std::shared_ptr<Communicator>> communicators, const Build& build);

  /// In microseconds, on the slowest rank.
  double time_replay(BuildSettings settings) const;
  /// This rank's microseconds for each node.
  std::vector<double> time_calls(BuildSettings settings) const;

 private:
  struct Saved {
    at::Tensor tensor;
    at::Tensor before;
    bool is_counter = false;
  };

  void with_runner(BuildSettings settings, const std::function<void()>& use) const;
  void restore() const;
  /// From the state as it was. Returns the seconds that each took.
  double replay(int count) const;

  StepContext& context_;
  Variant& variant_;
  std::vector<std::shared_ptr<Communicator>> communicators_;
  const Build& build_;
  std::vector<at::Tensor> inputs_;
  std::vector<Saved> saved_;
  std::vector<at::Tensor> generator_states_;
  bool takes_one_step_;  // a later step on the same inputs might fail
};

}  // namespace stepgraph
