// stepgraph's own matrix products, for shapes at which cuBLASLt's kernels mostly start up.
#pragma once

#include <vector>

#include "stepgraph/kernels/kernel.h"
#include "stepgraph/kernels/matmul.h"

namespace stepgraph {

struct MatmulTile {
  int rows = 0;
  int columns = 0;
  int splits = 0;  ///< warps that share its depth
};

/// The tiles that are worth timing, the likeliest first. None for a large product, or for float32
/// without TF32.
std::vector<MatmulTile> small_matmul_tiles(const MatmulShape& shape);

KernelSource small_matmul_kernel(const MatmulShape& shape, const MatmulTile& tile);
void launch_small_matmul(const MatmulShape& shape, const MatmulTile& tile,
                         const MatmulOperands& operands, cudaStream_t stream);

}  // namespace stepgraph
