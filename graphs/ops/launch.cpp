#include "stepgraph/graphs/ops/launch.h"

#include <c10/cuda/CUDAStream.h>

#include "stepgraph/support/mapped.h"

namespace stepgraph::loops {

std::vector<void*> addresses_of(std::span<const at::Tensor> operands) {
  return mapped(operands,
                [](const at::Tensor& each) { return each.defined() ? each.data_ptr() : nullptr; });
}

void launch_in_turn(const std::vector<LoopKernel>& kernels, std::vector<void*> addresses,
                    std::vector<TensorMap> maps) {
  std::array<void*, 2> parameters{static_cast<void*>(addresses.data()), maps.data()};
  for (const auto& [source, grid] : kernels)
    Kernel::load(source).launch_with(grid, c10::cuda::getCurrentCUDAStream(), parameters.data());
}

}  // namespace stepgraph::loops
