#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/executor/optim/adopted.h"
#include "stepgraph/graphs/run/runner.h"

namespace stepgraph {

/// The 16-bit weights that one replay's update leaves for the next replay.
class WeightCopies {
 public:
  WeightCopies() = default;
  /// Allocates the copies that the program's updates write, and binds them.
  WeightCopies(const Program& program, Bindings& bindings,
               const std::vector<std::shared_ptr<AdoptedOptimizer>>& optimizers);

  /// Makes the copies again, on the current stream, unless a replay was the last to change a
  /// weight.
  void before_replay() const;
  void after_replay() { version_ = current_version(); }
  /// For a change to the weights that moves no version counter.
  void forget() { version_.reset(); }

 private:
  int64_t current_version() const;

  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  // each with its source
  std::vector<at::Tensor> parameters_;
  std::optional<int64_t> version_;
};

}  // namespace stepgraph
