// `stepgraph::attention_`: a generated kernel on a GPU, and ATen's attention on the CPU.
#include "stepgraph/graphs/ops/attention.h"

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "stepgraph/graphs/loops/attention_streamed.h"
#include "stepgraph/graphs/ops/launch.h"
#include "stepgraph/graphs/ops/loops.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph::loops {
namespace {

void attend_by_aten(const BoundAttention& bound) {
  using Call = AttentionCall;
  const std::vector<at::Tensor>& all = bound.operands;
  if (!bound.call.is_backward()) {
    const auto [output, logs] = at::_scaled_dot_product_flash_attention_for_cpu(
        all[Call::query], all[Call::key], all[Call::value], 0, bound.call.is_causal, {},
        bound.call.scale);
    all[Call::output].copy_(output);
    all[Call::logs].copy_(logs);
    return;
  }
  const auto [of_query, of_key, of_value] =
      at::_scaled_dot_product_flash_attention_for_cpu_backward(
          all[Call::of_output], all[Call::query], all[Call::key], all[Call::value],
          all[Call::output], all[Call::logs], 0, bound.call.is_causal, {}, bound.call.scale);
  all[Call::of_query].copy_(of_query);
  all[Call::of_key].copy_(of_key);
  all[Call::of_value].copy_(of_value);
}

void launch_streamed(const BoundAttention& bound) {
  const auto& [operands, call] = bound;
  const at::Tensor scratch =
      at::empty({scratch_bytes(call)}, operands[0].options().dtype(at::kByte));
  std::vector<void*> addresses = addresses_of(operands);
  addresses.push_back(scratch.data_ptr());
  std::vector<TensorMap> maps(streamed_tensors.size());
  for (size_t i = 0; const size_t place : streamed_tensors) {
    if (place < operands.size())
      maps.at(i++) = make_tensor_map(addresses[place], boxes_of_heads(call.tensors[place]));
  }
  std::vector<LoopKernel> kernels = call.kernels();
  int& blocks = kernels.back().grid.blocks;
  blocks = std::min(blocks, at::cuda::getCurrentDeviceProperties()->multiProcessorCount);
  launch_in_turn(kernels, std::move(addresses), std::move(maps));
}

void run_attention(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const BoundAttention bound(*stack);
  if (!bound.operands[0].is_cuda()) return attend_by_aten(bound);
  const c10::DeviceGuard guard(bound.operands[0].device());
  if (bound.call.is_streamed()) return launch_streamed(bound);
  launch_in_turn(bound.call.kernels(), addresses_of(bound.operands));
}

}  // namespace

BoundAttention::BoundAttention(std::vector<c10::IValue>& stack) {
  using own_calls::Attention;
  const std::vector<c10::IValue> given = torch::jit::pop(stack, Attention::streaming_teams + 1);
  operands = mapped(given[Attention::read].toTensorVector(), on_aligned_memory);
  std::ranges::move(given[Attention::written].toTensorVector(), std::back_inserter(operands));
  call = {mapped(operands, aligned_view),
          given[Attention::is_causal].toBool(),
          given[Attention::scale].toDouble(),
          static_cast<int>(given[Attention::blocks_each_head].toInt()),
          given[Attention::in_warpgroups].toBool(),
          static_cast<int>(given[Attention::streaming_teams].toInt())};
}

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  library.def(
      "attention_(Tensor(a!)[] written, Tensor[] read, bool is_causal, float scale, "
      "int blocks_each_head, bool in_warpgroups, int streaming_teams) -> ()",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                      torch::CppFunction::makeFromBoxedFunction<&run_attention>()));
}

}  // namespace stepgraph::loops
