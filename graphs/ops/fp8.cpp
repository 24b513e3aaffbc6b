// `stepgraph::quantize_`, a generated kernel on a GPU, and `scaled_matmul_`, which is ATen's.
#include "stepgraph/graphs/ops/fp8.h"

#include <ATen/ATen.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "stepgraph/graphs/ops/launch.h"
#include "stepgraph/graphs/ops/loops.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph::loops {
namespace {

using own_calls::Quantize;

void quantize_by_aten(const BoundQuantize& bound) {
  const auto& [by_rows, by_columns, scale, matrix, largest] = bound.operands;
  const double limit = largest_of(bound.call.format);
  scale.copy_((largest[0] / limit).clamp_min(least_scale));
  const at::Tensor narrow = (matrix.to(at::kFloat) * scale.reciprocal())
                                .clamp_(-limit, limit)
                                .to(to_scalar_type(bound.call.format));
  for (const at::Tensor& copy : {by_rows, by_columns}) {
    if (copy.defined()) copy.view(at::kByte).copy_(narrow.view(at::kByte));
  }
}

void run_quantize(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const BoundQuantize bound(*stack);
  const at::Tensor& matrix = bound.operands[Quantize::matrix];
  if (!matrix.is_cuda()) return quantize_by_aten(bound);
  const c10::DeviceGuard guard(matrix.device());
  launch_in_turn({bound.call.kernel()}, addresses_of(bound.operands));
}

void run_scaled_matmul(at::Tensor out, const at::Tensor& left, const at::Tensor& right,
                       const at::Tensor& left_scale, const at::Tensor& right_scale,
                       const std::optional<at::Tensor>& bias, bool fast_accumulation) {
  at::_scaled_mm_out(out, left, right, left_scale, right_scale, bias, std::nullopt,
                     out.scalar_type(), fast_accumulation);
}

}  // namespace

BoundQuantize::BoundQuantize(std::vector<c10::IValue>& stack) {
  const std::vector<c10::IValue> given = torch::jit::pop(stack, operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (given[i].isTensor()) operands.at(i) = given[i].toTensor();
  }
  auto& [by_rows, by_columns, scale, matrix, largest] = operands;
  matrix = on_aligned_memory(matrix);
  call = {view_of(matrix, 0), view_of(by_rows.defined() ? by_rows : by_columns, 0).dtype,
          by_rows.defined(), by_columns.defined()};
}

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  library.def(
      "quantize_(Tensor(a!)? by_rows, Tensor(b!)? by_columns, Tensor(c!) scale, Tensor matrix, "
      "Tensor largest) -> ()",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                      torch::CppFunction::makeFromBoxedFunction<&run_quantize>()));
  library.def(
      "scaled_matmul_(Tensor(a!) out, Tensor left, Tensor right, Tensor left_scale, "
      "Tensor right_scale, Tensor? bias, bool fast_accumulation) -> ()",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &run_scaled_matmul));
}

}  // namespace stepgraph::loops
