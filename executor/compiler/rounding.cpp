#include "stepgraph/executor/compiler/rounding.h"

#include <algorithm>

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include "stepgraph/executor/common/distance.h"
#include "stepgraph/graphs/program/operators.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/support/environment.h"

namespace stepgraph {
namespace {

constexpr Rounding float64{0x1p-49, 1e-12, 1e-11};
constexpr Rounding float32{0x1p-20, 1e-5, 1e-4};
constexpr Rounding ten_bits{0x1p-12, 0x1p-10, 0x1p-8};  // tf32 and fp16
constexpr Rounding bfloat16{0x1p-9, 0x1p-7, 0x1p-6};

constexpr auto narrow_sums = at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK;

}  // namespace

Rounding rounding_of(const Program& recorded, c10::Device device) {
  const bool has_tf32 = device.is_cuda() && is_tf32_allowed();
  Rounding coarsest = float64;
  const auto note = [&](bool holds, const Rounding& rounding) {
    if (holds && rounding.nudge > coarsest.nudge) coarsest = rounding;
  };
  const auto note_view = [&](const View& view) {
    note(view.dtype == DType::bf16, bfloat16);
    note(view.dtype == DType::f16, ten_bits);
    note(view.dtype == DType::f32 || view.dtype == DType::c64, float32);
  };
  for (const Node& node : recorded.nodes) {
    for_each_view(node.arguments, note_view);
    for (const std::optional<View>& result : node.results) {
      if (result) note_view(*result);
    }
    note(has_tf32 && node.math.tf32_matmul && has_trait(node.op, Trait::cublas), ten_bits);
    note(has_tf32 && node.math.tf32_convolution && has_trait(node.op, Trait::cudnn), ten_bits);
    note(node.op == own_calls::AllReduce::op &&
             *node.arguments[own_calls::AllReduce::bf16].get<bool>(),
         bfloat16);
  }
  return coarsest;
}

at::Tensor nudged(const at::Tensor& tensor, double share, int trial) {
  const int64_t size = tensor.element_size();
  const auto extent = static_cast<int64_t>(
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), /*itemsize=*/1));
  const at::Tensor flat = tensor.as_strided({extent}, {1});
  const at::Tensor result = at::empty_like(flat);
  share = std::max(share, 0.51 * epsilon_of(tensor.scalar_type()));
  const auto multiplier = static_cast<int64_t>(0x9E3779B97F4A7C15U * (trial / 2 * 2 + 1));
  for (int64_t start = 0; start < extent; start += chunk_size) {
    const at::Tensor values = flat.slice(0, start, start + chunk_size);
    const at::Tensor bits = values.view(size == 2 ? at::kShort : size == 4 ? at::kInt : at::kLong);
    const at::Tensor hash = bits.to(at::kLong).mul(multiplier);
    const at::Tensor up = trial % 2 == 0 ? hash.lt(0) : hash.ge(0);
    const at::Tensor moved = at::where(up, values * (1 + share), values * (1 - share));
    const at::Tensor stays_between = moved.gt(values.floor()) & moved.lt(values.ceil());
    const at::Tensor shrinks_large = values.abs().ge(256) & up.logical_not();
    result.slice(0, start, start + chunk_size)
        .copy_(at::where(stays_between | shrinks_large, moved, values));
  }
  return result.as_strided(tensor.sizes(), tensor.strides());
}

WidePartialSums::WidePartialSums()
    : bf16_was_narrow_(at::globalContext().allowBF16ReductionCuBLAS() == narrow_sums),
      fp16_was_narrow_(at::globalContext().allowFP16ReductionCuBLAS() == narrow_sums) {
  if (bf16_was_narrow_) at::globalContext().setAllowBF16ReductionCuBLAS(false);
  if (fp16_was_narrow_) at::globalContext().setAllowFP16ReductionCuBLAS(false);
}

WidePartialSums::~WidePartialSums() {
  if (bf16_was_narrow_) at::globalContext().setAllowBF16ReductionCuBLAS(true);
  if (fp16_was_narrow_) at::globalContext().setAllowFP16ReductionCuBLAS(true);
}

}  // namespace stepgraph
