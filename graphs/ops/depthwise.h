#pragma once

#include <array>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "stepgraph/graphs/loops/depthwise.h"

namespace stepgraph::loops {

/// The arguments of `stepgraph::depthwise_`.
struct BoundDepthwise {
  /// Takes them off the stack, and allocates the scratch.
  explicit BoundDepthwise(std::vector<c10::IValue>& stack);

  /// The parameter of its kernels.
  std::vector<void*> addresses() const;

  std::array<at::Tensor, 4> operands;
  DepthwiseCall call;
};

}  // namespace stepgraph::loops
