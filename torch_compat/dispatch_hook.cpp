#include "stepgraph/torch_compat/dispatch_hook.h"

#include <mutex>
#include <optional>
#include <unordered_set>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/AutogradState.h>
#include <torch/library.h>

#include "stepgraph/torch_compat/version.h"

namespace stepgraph {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// Calls are taken at this key. Torch 2.11 leaves it free, so a thread switches it on, and one
// fallback gets all operators.
constexpr DispatchKey hooked_key = DispatchKey::Fake;
// Newer torch takes a thread with that key on for one with fake tensors, and its Python library
// brings a fallback for it. There a thread switches this key on, which ranks above autograd, and it
// sends each call on with the other key added.
constexpr DispatchKey entry_key = DispatchKey::TESTING_ONLY_GenericMode;

thread_local const DispatchHook::Handler* current_handler = nullptr;

DispatchKey switch_key();

DispatchKeySet after(DispatchKey key) {
  return {DispatchKeySet::FULL_AFTER, key};
}

// Autograd's layer takes these apart, and inference mode skips that layer. Whole, they could hide a
// read by the host.
bool is_only_composite(const c10::OperatorHandle& op, DispatchKeySet keys) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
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

// One operator's kernel at the hooked key. It outranks torch's fallback, which keeps its own calls.
struct HookedKernel final : c10::OperatorKernel {
  explicit HookedKernel(const c10::OperatorHandle& op) {
    if (op.hasComputedKernelForDispatchKey(hooked_key))
      former.emplace(op.getComputedKernelForDispatchKey(hooked_key));
  }

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const bool is_ours = c10::impl::tls_is_dispatch_key_included(entry_key) &&
                         !c10::impl::tls_is_dispatch_key_excluded(entry_key);
    if (is_ours || !former) {
      take_call(op, keys, stack);
    } else {
      former->callBoxed(op, keys, stack);
    }
  }

  std::optional<c10::SafeKernelFunction> former;
};

// An operator gets its kernel when it is first called, so it may be defined in the midst of a step.
void give_kernel(const c10::OperatorHandle& op) {
  static std::mutex mutex;
  static auto* given = new std::unordered_set<c10::OperatorHandle>();
  static auto* registrations = new std::vector<c10::RegistrationHandleRAII>();
  const std::scoped_lock lock(mutex);
  if (!given->insert(op).second) return;
  registrations->push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), hooked_key,
      c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<HookedKernel>(op)), std::nullopt,
      nullptr, "stepgraph"));
}

void enter(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  give_kernel(op);
  op.redispatchBoxed((keys & after(entry_key)).add(hooked_key), stack);
}

DispatchKey switch_key() {
  static const DispatchKey key = [] {
    const bool taken = STEPGRAPH_TORCH_SINCE(12) ||
                       c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(hooked_key);
    const DispatchKey free_key = taken ? entry_key : hooked_key;
    static auto* library =
        new torch::Library(torch::Library::IMPL, "_", free_key, __FILE__, __LINE__);
    library->fallback(taken ? torch::CppFunction::makeFromBoxedFunction<&enter>()
                            : torch::CppFunction::makeFromBoxedFunction<&take_call>());
    return free_key;
  }();
  return key;
}

}  // namespace

DispatchHook::DispatchHook(Handler handle)
    : handle_(std::move(handle)),
      multithreading_(c10::AutogradState::get_tls_state().get_multithreading_enabled()),
      key_(switch_key()) {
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

DispatchHook::Pause::Pause() : key(switch_key()) {}

DispatchHook::Resume::Resume()
    : keys(c10::impl::tls_local_dispatch_key_set().included_,
           c10::impl::tls_local_dispatch_key_set().excluded_.remove(switch_key())) {}

}  // namespace stepgraph
