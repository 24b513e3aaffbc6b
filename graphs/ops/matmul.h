#pragma once

#include <vector>

#include "stepgraph/graphs/program/program.h"
#include "stepgraph/kernels/compiler.h"

namespace stepgraph {

/// The kernels of stepgraph's own that a `stepgraph::matmul_` call will time or run.
std::vector<KernelSource> matmul_kernels(const Node& call);

}  // namespace stepgraph
