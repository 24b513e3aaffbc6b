#pragma once

#include <cuda_runtime_api.h>

#include "stepgraph/kernels/compiler.h"

namespace stepgraph {

/// Puts a kernel in the place of each small memset. A memset between two kernels holds a graph up
/// for several microseconds, and cuDNN's attention has one in each call.
void replace_memsets(cudaGraph_t graph);

/// For elements of 1, 2 or 4 bytes.
KernelSource fill_kernel(unsigned element_bytes);

}  // namespace stepgraph
