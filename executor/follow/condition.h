#pragma once

#include "stepgraph/executor/follow/tape.h"

namespace stepgraph {

/// A truth value that the host has read, and that a few calls compute from what the step has not
/// changed, as `mask.all()` does. Those calls run ahead by themselves. So the read splits no graph,
/// and host code that has branched on it can be skipped whenever it comes out the same.
struct Condition {
  /// Runs the calls on these tensors, and waits for them. Nothing if they throw.
  std::optional<bool> evaluate(const std::vector<Window>& externals, c10::Device device) const;

  Tape::Slice slice;
  int64_t offset = 0;  ///< of the value, in the slice's kept buffer
  bool answer = false;
};

}  // namespace stepgraph
