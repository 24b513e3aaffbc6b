// `stepgraph::stamp_` reads the device's clock, in nanoseconds.
#include <chrono>

#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "stepgraph/kernels/kernel.h"
#include "stepgraph/kernels/marks.h"

namespace stepgraph {
namespace {

void run_stamp(const at::Tensor& clock) {
  if (!clock.is_cuda()) {
    clock.fill_(
        std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
    return;
  }
  const c10::DeviceGuard guard(clock.device());
  Kernel::load(marks_kernel("stamp"))
      .launch({.threads = 1}, c10::cuda::getCurrentCUDAStream(), clock.data_ptr<int64_t>());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  library.def("stamp_(Tensor(a!) clock) -> ()",
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &run_stamp));
}

}  // namespace stepgraph
