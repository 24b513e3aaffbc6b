// Programmatic dependent launch: a kernel's blocks take their places while the one before it runs.
#pragma once

namespace stepgraph::device {

/// A kernel that is launched with Grid::early calls this in every thread, before it touches memory.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace stepgraph::device
