#pragma once

#include <array>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "stepgraph/graphs/loops/quantize.h"

namespace stepgraph::loops {

/// The arguments of `stepgraph::quantize_`.
struct BoundQuantize {
  /// Takes them off the stack.
  explicit BoundQuantize(std::vector<c10::IValue>& stack);

  std::array<at::Tensor, 5> operands;
  QuantizeCall call;
};

}  // namespace stepgraph::loops
