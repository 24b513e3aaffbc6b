// `stepgraph::loops_`: a generated kernel on a GPU, and the interpreter on the CPU.
#include "stepgraph/graphs/ops/loops.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/loops/kernel.h"
#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/graphs/ops/launch.h"
#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph::loops {
namespace {

struct BodyHolder : torch::CustomClassHolder {
  explicit BodyHolder(LoopBody held) : body(std::move(held)) {}
  LoopBody body;
};

std::vector<View> take_views(at::TensorList tensors, std::vector<at::Tensor>& operands) {
  std::vector<View> views;
  for (const at::Tensor& tensor : tensors) {
    views.emplace_back(aligned_view(tensor)).buffer = static_cast<int>(operands.size());
    operands.push_back(tensor);
  }
  return views;
}

void launch_staged(const BoundLoops& call, LoopKernel kernel, const std::vector<void*>& addresses) {
  const Loop& loop = call.loops[0];
  std::vector<at::Tensor> factors;
  std::vector<TensorMap> maps;
  for (const auto& [factor, form] : mapped_factors(loop)) {
    void* address =
        factors.emplace_back(on_aligned_memory(call.operands[factor->view.buffer])).data_ptr();
    maps.push_back(std::visit([&](auto& each) { return make_tensor_map(address, each); }, form));
  }
  kernel.grid.blocks =
      Staging(loop).blocks(at::cuda::getCurrentDeviceProperties()->multiProcessorCount);
  launch_in_turn({std::move(kernel)}, addresses, std::move(maps));
}

void run_loops(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const BoundLoops call(*stack);
  if (!call.operands.at(0).is_cuda()) {
    for (const Loop& loop : call.loops) interpret(loop, call.operands);
    return;
  }
  const c10::DeviceGuard guard(call.operands[0].device());
  std::vector<void*> addresses = call.addresses();
  const LoopKernel kernel = generate(call.loops);
  if (is_staged(call.loops[0])) return launch_staged(call, kernel, addresses);
  launch_in_turn({kernel}, std::move(addresses));
}

}  // namespace

at::Tensor on_aligned_memory(const at::Tensor& tensor) {
  if (reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0) return tensor;
  View view = view_of(tensor, 0);
  view.offset = 0;
  return tensor_on(
      bytes_on(borrowed(tensor.data_ptr(), view.extent(), tensor.device())).clone().storage(),
      view);
}

c10::IValue boxed_body(LoopBody body) {
  return c10::IValue::make_capsule(c10::make_intrusive<BodyHolder>(std::move(body)));
}

BoundLoops::BoundLoops(std::vector<c10::IValue>& stack) {
  const std::vector<c10::IValue> given = torch::jit::pop(stack, 3);
  const std::vector<View> written = take_views(given[0].toTensorVector(), operands);
  const std::vector<View> read = take_views(given[1].toTensorVector(), operands);
  loops = with_views(*dynamic_cast<const BodyHolder&>(*given[2].toCapsule()).body, written, read);
}

std::vector<void*> BoundLoops::addresses() const {
  std::vector<void*> all;
  for (const Loop& loop : loops) {
    loop.for_each_access(
        [&](const Instruction& access) { all.push_back(operands[access.view.buffer].data_ptr()); });
  }
  return all;
}

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  library.def("loops_(Tensor(a!)[] written, Tensor[] read, Capsule body) -> ()",
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                              torch::CppFunction::makeFromBoxedFunction<&run_loops>()));
}

}  // namespace stepgraph::loops
