// `stepgraph::philox_counters`: hands a captured generator's state to generated kernels.
#include <mutex>

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "stepgraph/kernels/kernel.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph {
namespace {

at::Tensor philox_counters(int64_t rows, c10::Device gpu) {
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(gpu.index());
  const std::scoped_lock lock(generator.mutex());
  const at::PhiloxCudaState state = generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
  TORCH_CHECK(state.captured_, "stepgraph::philox_counters runs only in a capture");
  at::Tensor table = at::empty({rows, 2}, at::dtype(at::kLong).device(gpu));
  Kernel::load(
      {"#include \"philox.cuh\"", "stepgraph::device::philox_counters<unsigned long long>"})
      .launch({.blocks = static_cast<int>(ceil_div(rows, device::block_threads))},
              c10::cuda::getCurrentCUDAStream(), table.data_ptr(), static_cast<unsigned>(rows),
              state.seed_.ptr, state.offset_.ptr, uint64_t{state.offset_intragraph_});
  return table;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  library.def("philox_counters(int rows, Device device) -> Tensor",
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &philox_counters));
}

}  // namespace stepgraph
