#include "stepgraph/collectives/operators.h"

#include <algorithm>
#include <string_view>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>
#include <torch/library.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/collectives/engine/engine.h"
#include "stepgraph/collectives/step.h"
#include "stepgraph/kernels/kernel.h"
#include "stepgraph/kernels/marks.h"
#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

constexpr size_t codes_each = 3;  // a transfer's kind, reduction and peer

void run(Operation operation, int64_t communicator, int64_t timeout_ms) {
  if (timeout_ms != 0) operation.timeout = std::chrono::milliseconds(timeout_ms);
  const std::shared_ptr<Communicator> group = Communicator::find(communicator);
  if (DryRun* dry_run = DryRun::current()) {
    group->engine().prepare(operation);
    dry_run->note(communicator, operation);
    group->engine().run_alone(operation);
  } else {
    group->engine().run_operator(std::move(operation));
  }
}

template <bool sharded>
void all_reduce_kernel(at::TensorList tensors, std::string_view reduction, int64_t communicator,
                       bool joined, bool bf16, const std::optional<at::Tensor>& weight,
                       int64_t timeout_ms) {
  Operation operation{
      .joined = joined, .sharded = sharded, .bf16 = bf16, .weight = weight.value_or(at::Tensor())};
  for (const at::Tensor& tensor : tensors) {
    operation.transfers.push_back({.output = tensor, .reduction = parse_reduction(reduction)});
  }
  run(std::move(operation), communicator, timeout_ms);
}

bool takes_input(OperationKind kind) {
  return !is_in_place(kind) && kind != OperationKind::receive && kind != OperationKind::barrier;
}

bool gives_output(OperationKind kind) {
  return kind != OperationKind::send && kind != OperationKind::barrier;
}

void transfers_kernel(at::TensorList outputs, at::TensorList inputs, at::IntArrayRef codes,
                      int64_t communicator, int64_t timeout_ms) {
  const auto next = [](at::TensorList& tensors) {
    const at::Tensor& first = tensors.at(0);
    tensors = tensors.slice(1);
    return first;
  };
  Operation operation;
  for (size_t i = 0; i + codes_each <= codes.size(); i += codes_each) {
    const auto kind = static_cast<OperationKind>(codes[i]);
    operation.transfers.push_back({kind, gives_output(kind) ? next(outputs) : at::Tensor(),
                                   takes_input(kind) ? next(inputs) : at::Tensor(),
                                   static_cast<Reduction>(codes[i + 1]),
                                   static_cast<int>(codes[i + 2])});
  }
  run(std::move(operation), communicator, timeout_ms);
}

void gate_kernel(const at::Tensor& gates, at::IntArrayRef communicators) {
  if (DryRun* dry_run = DryRun::current()) {
    for (const int64_t id : communicators) dry_run->use(id);
  }
  auto* counts = static_cast<device::Gates*>(gates.data_ptr());
  if (!gates.is_cuda()) {
    ++counts->passed;  // a collective that fails on the CPU throws, and the step stops there
    return;
  }
  if (communicators.size() > device::most_gated_communicators) {
    throw CompileError(
        fmt::format("A step can use at most {} communicators.", device::most_gated_communicators));
  }
  device::AbortFlags aborted{};
  for (const int64_t id : communicators) {
    aborted.flags[aborted.count++] = Communicator::find(id)->engine().abort_flag();
  }
  const c10::cuda::CUDAGuard guard(gates.device());
  Kernel::load(marks_kernel("gate"))
      .launch({.threads = 1}, c10::cuda::getCurrentCUDAStream(), aborted, counts);
}

template <typename Kernel>
auto find_operator(std::string_view name) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(fmt::format("stepgraph::{}_", name).c_str(), "")
      .typed<Kernel>();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  const auto define = [&](std::string_view name, std::string_view arguments, auto kernel) {
    library.def(fmt::format("{}_({}) -> ()", name, arguments).c_str(),
                torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kernel));
    // Like a write under no_grad: parameters are broadcast as they are.
    library.impl(
        fmt::format("{}_", name).c_str(),
        torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  };
  constexpr std::string_view reducing =
      "Tensor(a!)[] tensors, str reduction, int communicator, bool joined=False, bool bf16=False, "
      "Tensor? weight=None, int timeout_ms=0";
  constexpr std::string_view general =
      "Tensor(a!)[] outputs, Tensor[] inputs, int[] codes, int communicator, int timeout_ms=0";
  define("all_reduce", reducing, &all_reduce_kernel<false>);
  define("reduce_shards", reducing, &all_reduce_kernel<true>);
  // These differ only in name, which is for the plan's readers.
  define("coalesced", general, &transfers_kernel);
  for (const std::string_view name : operation_names) {
    if (name != name_of(OperationKind::all_reduce)) define(name, general, &transfers_kernel);
  }
  define("gate", "Tensor(a!) gates, int[] communicators", &gate_kernel);
}

void call_operator(const Operation& operation, int64_t communicator) {
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> inputs;
  std::vector<int64_t> codes;
  bool one_reduction = true;
  for (const auto& [kind, output, input, reduction, peer] : operation.transfers) {
    if (gives_output(kind)) outputs.push_back(output);
    if (takes_input(kind)) inputs.push_back(input);
    codes.insert(codes.end(), {static_cast<int64_t>(kind), static_cast<int64_t>(reduction), peer});
    one_reduction = one_reduction && reduction == operation.transfers[0].reduction;
  }
  const int64_t timeout_ms = operation.timeout ? operation.timeout->count() : 0;
  std::string_view name = operation.sharded ? "reduce_shards" : operation.name();
  if (operation.sharded || name == name_of(OperationKind::all_reduce)) {
    if (one_reduction) {
      const auto weight =
          operation.weight.defined() ? std::optional(operation.weight) : std::nullopt;
      find_operator<decltype(all_reduce_kernel<false>)>(name).call(
          outputs, name_of(operation.transfers[0].reduction), communicator, operation.joined,
          operation.bf16, weight, timeout_ms);
      return;
    }
    name = "coalesced";
  }
  find_operator<decltype(transfers_kernel)>(name).call(outputs, inputs, codes, communicator,
                                                       timeout_ms);
}

void call_gate(const at::Tensor& gates, const std::vector<int64_t>& communicators) {
  find_operator<decltype(gate_kernel)>("gate").call(gates, communicators);
}

}  // namespace stepgraph
