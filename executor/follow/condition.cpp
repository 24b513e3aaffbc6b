#include "stepgraph/executor/follow/condition.h"

#include "stepgraph/executor/follow/segment.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/torch_compat/dispatch_hook.h"

namespace stepgraph {

std::optional<bool> Condition::evaluate(const std::vector<Window>& externals,
                                        c10::Device device) const {
  const Tape::Stretch& calls = slice.stretch;
  const DispatchHook::Suspend unseen;
  const KernelSettingsGuard settings(calls.trace.settings);
  try {
    const c10::Storage made =
        run_trace(calls.trace, {externals, calls.arguments.numbers}, device)[0];
    return tensor_on(made, {.dtype = DType::boolean, .offset = offset}).item<bool>();
  } catch (const c10::Error&) {
    return std::nullopt;  // it is thrown again when the tape runs
  }
}

}  // namespace stepgraph
