// Launches generated kernels whose first parameter is the addresses of their operands.
#pragma once

#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/loops/kernel.h"
#include "stepgraph/kernels/tensor_map.h"

namespace stepgraph::loops {

/// Null for an undefined one.
std::vector<void*> addresses_of(std::span<const at::Tensor> operands);

/// On the current stream. The `maps` are the second parameter of those that have one.
void launch_in_turn(const std::vector<LoopKernel>& kernels, std::vector<void*> addresses,
                    std::vector<TensorMap> maps = {});

}  // namespace stepgraph::loops
