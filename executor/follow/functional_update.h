// stepgraph's update in place of the arithmetic of a stock optimizer's `step()`. The stock code
// still makes the state, runs the hooks and reads the settings, so there is nothing to keep in
// step.
#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/executor/optim/kind.h"
#include "stepgraph/executor/optim/update.h"

namespace stepgraph {

/// One group's parameters that have gradients.
struct GroupUpdate {
  const OptimizerKind* kind = nullptr;
  device::Settings settings{};
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  std::vector<std::vector<at::Tensor>> moments;  ///< a list for each that the settings keep
  /// Empty for an optimizer that keeps no count. Any past the parameters' are only advanced.
  std::vector<at::Tensor> steps;
  UpdateOptions options;
};

/// Returns false, and does nothing, for tensors that only the stock arithmetic takes.
bool update_group(const GroupUpdate& group);

}  // namespace stepgraph
