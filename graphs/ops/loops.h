#pragma once

#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::loops {

/// The arguments of `stepgraph::loops_`, parsed. Each tensor counts as a buffer of its own.
struct BoundLoops {
  BoundLoops(at::TensorList written, at::TensorList read, std::string_view code);

  /// The parameter of the loops' kernel.
  std::vector<void*> addresses() const;

  std::vector<at::Tensor> operands;
  std::vector<Loop> loops;
};

}  // namespace stepgraph::loops
