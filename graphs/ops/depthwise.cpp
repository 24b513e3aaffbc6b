// `stepgraph::depthwise_`: generated kernels on a GPU, and ATen's convolution on the CPU.
#include "stepgraph/graphs/ops/depthwise.h"

#include <ATen/ATen.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph::loops {
namespace {

using own_calls::Depthwise;

at::Tensor depthwise_by_aten(const BoundDepthwise& bound) {
  const auto& [input, weight, output, bias] = bound.operands;
  const auto& [views, wanted, stride, padding] = bound.call;
  if (wanted == Depthwise::output)
    return at::conv2d(input, weight, bias, stride, padding, {1, 1}, input.size(1));
  const auto [of_input, of_weight, of_bias] = at::convolution_backward(
      output, input, weight, std::nullopt, stride, padding, {1, 1}, false, {0, 0}, input.size(1),
      {wanted == Depthwise::input, wanted == Depthwise::weight, false});
  return wanted == Depthwise::input ? of_input : of_weight;
}

void run_depthwise(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const BoundDepthwise bound(*stack);
  if (!bound.operands[0].is_cuda()) {
    bound.operands.at(bound.call.wanted).copy_(depthwise_by_aten(bound));
    return;
  }
  const c10::DeviceGuard guard(bound.operands[0].device());
  std::vector<void*> addresses = bound.addresses();
  void* parameter = static_cast<void*>(addresses.data());
  for (const auto& [source, grid] : bound.call.kernels())
    Kernel::load(source).launch_with(grid, c10::cuda::getCurrentCUDAStream(), &parameter);
}

}  // namespace

BoundDepthwise::BoundDepthwise(std::vector<c10::IValue>& stack) {
  const std::vector<c10::IValue> given = torch::jit::pop(stack, Depthwise::wanted + 1);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (given[i].isTensor()) operands.at(i) = given[i].toTensor();
    if (i < call.tensors.size()) call.tensors.at(i) = view_of(operands.at(i), 0);
  }
  call.wanted = given[Depthwise::wanted].toInt();
  call.stride = given[Depthwise::stride].to<std::array<int64_t, 2>>();
  call.padding = given[Depthwise::padding].to<std::array<int64_t, 2>>();
  if (call.scratch() > 0)
    operands.back() = at::empty({call.scratch()}, operands[0].options().dtype(at::kFloat));
}

std::vector<void*> BoundDepthwise::addresses() const {
  return mapped(operands,
                [](const at::Tensor& each) { return each.defined() ? each.data_ptr() : nullptr; });
}

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  library.def(
      "depthwise_(Tensor(a!) input, Tensor(b!) weight, Tensor(c!) output, Tensor? bias, "
      "int[2] stride, int[2] padding, int wanted) -> ()",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                      torch::CppFunction::makeFromBoxedFunction<&run_depthwise>()));
}

}  // namespace stepgraph::loops
