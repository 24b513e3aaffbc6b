#pragma once

#include <vector>

#include "stepgraph/graphs/program/loop.h"
#include "stepgraph/kernels/kernel.h"

namespace stepgraph::loops {

/// A kernel for independent loops, or for a chain. Its one parameter is the address of each
/// access's first element, loop by loop.
struct LoopKernel {
  KernelSource source;
  Grid grid;
};

/// Keeps a kernel's parameters under CUDA's 32 KB.
inline constexpr size_t most_operands = 2048;

/// Loops can share a kernel if they have no reduction, or tiles of as many warps, or are transposed
/// beside such tiles. The source depends on a view's offset only through its alignment, so all
/// layers of one shape get the same.
LoopKernel generate(const std::vector<Loop>& loops);

}  // namespace stepgraph::loops
