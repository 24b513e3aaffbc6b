// `stepgraph::loops_`: a generated kernel on a GPU, and the interpreter on the CPU.
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/loops/kernel.h"
#include "stepgraph/graphs/ops/interpreter.h"
#include "stepgraph/graphs/torch/bridge.h"

namespace stepgraph::loops {
namespace {

// Each tensor counts as a buffer of its own.
std::vector<View> take_views(at::TensorList tensors, std::vector<at::Tensor>& operands) {
  std::vector<View> views;
  for (const at::Tensor& tensor : tensors) {
    views.emplace_back(aligned_view(tensor)).buffer = static_cast<int>(operands.size());
    operands.push_back(tensor);
  }
  return views;
}

void launch(const std::vector<Loop>& loops, const std::vector<at::Tensor>& operands) {
  const c10::DeviceGuard guard(operands[0].device());
  std::vector<void*> addresses;
  for (const Loop& loop : loops) {
    loop.for_each_access([&](const Instruction& access) {
      addresses.push_back(operands[access.view.buffer].data_ptr());
    });
  }
  const LoopKernel kernel = generate(loops);
  void* parameter = static_cast<void*>(addresses.data());
  Kernel::load(kernel.source)
      .launch_with(kernel.grid, c10::cuda::getCurrentCUDAStream(), &parameter);
}

void run_loops(at::TensorList written, at::TensorList read, std::string_view code) {
  std::vector<at::Tensor> operands;
  const std::vector<View> written_views = take_views(written, operands);
  const std::vector<Loop> loops = parse_loops(code, written_views, take_views(read, operands));
  if (operands.at(0).is_cuda()) {
    launch(loops, operands);
    return;
  }
  for (const Loop& loop : loops) interpret(loop, operands);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  library.def("loops_(Tensor(a!)[] written, Tensor[] read, str code) -> ()",
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &run_loops));
}

}  // namespace stepgraph::loops
