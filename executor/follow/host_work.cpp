#include "stepgraph/executor/follow/host_work.h"

#include <algorithm>

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/torch_compat/dispatch_hook.h"

namespace stepgraph {

bool HostDraws::repeat(c10::function_ref<bool()> go_on) const {
  if (empty()) return go_on();
  const auto comes_out_alike = [](const Call& call) {
    std::vector<c10::IValue> stack = call.arguments;
    call.op.callBoxed(stack);
    if (call.result.isBool()) return stack[0].toBool() == call.result.toBool();
    call.result.toTensor().copy_(stack[0].toTensor());
    return true;
  };
  const auto unseen = [](const auto& work) {
    const DispatchHook::Suspend suspend;
    const c10::impl::ExcludeDispatchKeyGuard as_recorded(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    return work();
  };
  const GeneratorState before =
      unseen([] { return GeneratorState::of(at::detail::getDefaultCPUGenerator()); });
  auto go_back = c10::make_scope_exit([&] { unseen([&] { before.restore(); }); });
  if (!unseen([&] { return std::ranges::all_of(calls_, comes_out_alike); }) || !go_on())
    return false;
  go_back.release();
  return true;
}

HostWork::Source HostWork::source_of(const c10::Storage& storage) const {
  const Origin* origin = origins_.find(storage);
  if (origin == nullptr || origin->part != part_ || !storage.resizable()) return Source::other;
  return origin->is_drawn ? Source::draws : Source::literals;
}

HostWork::Source HostWork::source_of(std::span<const c10::IValue> arguments) const {
  Source source = Source::literals;
  for (const c10::IValue& value : arguments) {
    if (value.isGenerator()) return Source::other;
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!tensor.defined() || tensor.is_cuda() ||
          tensor.unsafeGetTensorImpl()->is_wrapped_number())
        return;
      source =
          std::max(source, is_plain_tensor(tensor) ? source_of(tensor.storage()) : Source::other);
    });
  }
  return source;
}

bool HostWork::note(const OperatorFacts& facts, HostDraws::Call call) {
  constexpr int64_t most_drawn = 64;  // elements
  const Source source = source_of(call.arguments);
  const c10::FunctionSchema& schema = call.op.schema();
  if (source == Source::other || !facts.name.starts_with("aten::") || facts.allocates ||
      schema.is_mutable() || schema.returns().size() != 1)
    return false;
  const bool is_drawn = facts.is_random || source == Source::draws;
  if (!call.result.isTensor()) {
    if (is_drawn && !call.result.isBool()) return false;
  } else {
    const at::Tensor& made = call.result.toTensor();
    // Only these have shapes, and throw errors, that no drawn value decides.
    const bool can_repeat =
        source == Source::literals ||
        (facts.is_pointwise && !facts.is_random && !at::isIntegralType(made.scalar_type(), false));
    if (!made.defined() || !made.is_cpu() || !is_plain_tensor(made) ||
        made.storage().use_count() > 1 || (is_drawn && (!can_repeat || made.numel() > most_drawn)))
      return false;
    origins_.set(made.storage(), {part_, is_drawn});
  }
  if (!is_drawn) return true;
  // Host code may yet reshape its own in place.
  const auto set_apart = [](c10::IValue& value) {
    if (!value.isTensor()) return;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number())
      value = tensor_on(tensor.storage(), view_of(tensor, 0));
  };
  std::ranges::for_each(call.arguments, set_apart);
  set_apart(call.result);
  draws_.push_back(std::move(call));
  return true;
}

}  // namespace stepgraph
