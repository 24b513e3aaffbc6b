#pragma once

#include "overlap.cuh"

namespace stepgraph::device {

template <typename T>
__global__ void fill(T* first, unsigned count, unsigned value) {
  await_earlier_kernels();
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) first[index] = static_cast<T>(value);
}

}  // namespace stepgraph::device
