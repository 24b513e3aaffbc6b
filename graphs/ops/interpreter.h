#pragma once

#include <span>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::loops {

/// Runs a loop as one ATen call for each instruction. A view's `buffer` is the place in `operands`
/// of a tensor that starts at its first element.
void interpret(const Loop& loop, std::span<const at::Tensor> operands);

}  // namespace stepgraph::loops
