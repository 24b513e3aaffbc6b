#pragma once

#include "stepgraph/kernels/compiler.h"
#include "stepgraph/kernels/device/marks.cuh"

namespace stepgraph {

/// `stamp`, `mark`, `gate` or `occupy`.
inline KernelSource marks_kernel(const std::string& name) {
  return {"#include \"marks.cuh\"", "stepgraph::device::" + name};
}

}  // namespace stepgraph
