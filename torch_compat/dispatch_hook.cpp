#include "stepgraph/torch_compat/dispatch_hook.h"

#include <mutex>
#include <sstream>
#include <unordered_set>
#include <utility>

#include <ATen/core/PythonFallbackKernel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/PyInterpreterHooks.h>
#include <torch/library.h>

#include "stepgraph/support/error.h"
#include "stepgraph/torch_compat/version.h"

namespace stepgraph {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// Calls are taken at `hooked_key`, just above Python's dispatch modes and subclasses. A thread
// switches the hook on with `switch_key`.
//
// Torch 2.11 leaves the Fake key free, so that is both, and one fallback gets all operators. Newer
// torch has no free key there. So a free key above autograd sends each call on with functorch's key
// added, where each operator gets a kernel of ours.
constexpr bool is_direct = !STEPGRAPH_TORCH_SINCE(12);
constexpr DispatchKey hooked_key =
    is_direct ? DispatchKey::Fake : DispatchKey::FuncTorchDynamicLayerBackMode;
constexpr DispatchKey switch_key = is_direct ? hooked_key : DispatchKey::TESTING_ONLY_GenericMode;

thread_local const DispatchHook::Handler* current_handler = nullptr;

DispatchKeySet after(DispatchKey key) {
  return {DispatchKeySet::FULL_AFTER, key};
}

// Autograd's layer takes these apart, and inference mode skips that layer. Whole, they could hide a
// read by the host. A subclass or a nested tensor has its own way with them.
bool is_only_composite(const c10::OperatorHandle& op, DispatchKeySet keys) {
  return !keys.has(DispatchKey::Python) && !keys.has(DispatchKey::NestedTensor) &&
         op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) &&
         !op.hasKernelForDispatchKey(keys.has(DispatchKey::CUDA) ? DispatchKey::CUDA
                                                                 : DispatchKey::CPU);
}

void take_call(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  if (is_only_composite(op, keys)) {
    op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
    return;
  }
  const DispatchHook::Pause not_again;
  if (current_handler != nullptr) {
    (*current_handler)(op, keys& after(hooked_key), *stack);
  } else {
    op.redispatchBoxed(keys & after(hooked_key), stack);  // a worker thread inherited the key
  }
}

// It outranks functorch's fallback, which keeps the calls for which that has switched the key on.
struct HookedKernel final : c10::OperatorKernel {
  explicit HookedKernel(const c10::OperatorHandle& op)
      : former(op.getComputedKernelForDispatchKey(hooked_key)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    if (c10::impl::tls_is_dispatch_key_included(hooked_key) &&
        !c10::impl::tls_is_dispatch_key_excluded(hooked_key)) {
      former.callBoxed(op, keys, stack);
    } else {
      take_call(op, keys, stack);
    }
  }

  c10::SafeKernelFunction former;
};

// An operator gets its kernel when it is first called, so it may be defined in the midst of a step.
void give_kernel(const c10::OperatorHandle& op) {
  static std::mutex mutex;
  static auto* given = new std::unordered_set<c10::OperatorHandle>();
  static auto* registrations = new std::vector<c10::RegistrationHandleRAII>();
  const std::scoped_lock lock(mutex);
  if (!given->insert(op).second) return;
  // Torch warns of the few operators that have a kernel there already. Ours calls that.
  struct : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silent;
  const c10::WarningUtils::WarningHandlerGuard no_warning(&silent);
  registrations->push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), hooked_key,
      c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<HookedKernel>(op)), std::nullopt,
      nullptr, "stepgraph"));
}

void enter(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  give_kernel(op);
  op.redispatchBoxed((keys & after(switch_key)).add(hooked_key), stack);
}

DispatchKey claim_key() {
  [[maybe_unused]] static const torch::Library* const library = [] {
    if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(switch_key)) {
      throw CompileError(c10::str("Another library has taken torch's ", switch_key,
                                  " dispatch key, which stepgraph records with. "
                                  "Compile in a process that does not load that library."));
    }
    auto* made = new torch::Library(torch::Library::IMPL, "_", switch_key, __FILE__, __LINE__);
    made->fallback(torch::CppFunction::makeFromBoxedFunction<(is_direct ? &take_call : &enter)>());
    return made;
  }();
  return switch_key;
}

}  // namespace

// Torch notes the file of each registration. A kernel for the meta device is often in Python
// anyway.
bool is_written_in_python(const c10::OperatorHandle& op) {
  std::istringstream lines(op.dumpState());
  for (std::string line; std::getline(lines, line);) {
    const bool computes = line.starts_with("CPU") || line.starts_with("CUDA") ||
                          line.starts_with("CompositeExplicit");
    if (computes && line.find(".py:") != std::string::npos) return true;
  }
  return false;
}

DispatchHook::DispatchHook(Handler handle)
    : handle_(std::move(handle)),
      multithreading_(c10::AutogradState::get_tls_state().get_multithreading_enabled()),
      key_(claim_key()) {
  current_handler = &handle_;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

DispatchHook::~DispatchHook() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(multithreading_);
  current_handler = nullptr;
}

bool DispatchHook::active() {
  return current_handler != nullptr;
}

bool DispatchHook::sees_calls() {
  return active() && c10::impl::tls_is_dispatch_key_included(switch_key) &&
         !c10::impl::tls_is_dispatch_key_excluded(switch_key);
}

bool DispatchHook::is_under_mode() {
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0;
}

bool DispatchHook::is_under_fake_mode_alone() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  return Modes::stack_len() == 1 && Modes::get_mode(c10::impl::TorchDispatchModeKey::FAKE);
}

// Torch's own fallback would turn off all keys above Python's, and ours are among them.
void DispatchHook::call_subclass(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack) {
  const Resume seen;
  const at::impl::MaybeSetTLSOnEntryGuard as_that_fallback_expects;
  const DispatchKeySet stay_on{DispatchKey::Python, switch_key, DispatchKey::DeferredInit,
                               DispatchKey::TESTING_ONLY_GenericWrapper};
  const c10::impl::ExcludeDispatchKeyGuard above(
      (DispatchKeySet(DispatchKeySet::FULL) ^ after(DispatchKey::Python)) - stay_on);
  (*c10::impl::getGlobalPyInterpreter())->dispatch(op, &stack);
}

DispatchHook::Suspend::Suspend()
    : handler_(std::exchange(current_handler, nullptr)),
      keys_(c10::default_included_set, c10::default_excluded_set) {
  if (!is_under_mode()) return;
  modes_ = c10::impl::TorchDispatchModeTLS::get_state();
  c10::impl::TorchDispatchModeTLS::set_state({});
}

DispatchHook::Suspend::~Suspend() {
  if (modes_) c10::impl::TorchDispatchModeTLS::set_state(*std::move(modes_));
  current_handler = handler_;
}

DispatchHook::Pause::Pause() : key(switch_key) {}

DispatchHook::Resume::Resume()
    : keys(c10::impl::tls_local_dispatch_key_set().included_,
           c10::impl::tls_local_dispatch_key_set().excluded_.remove(switch_key)) {}

}  // namespace stepgraph
