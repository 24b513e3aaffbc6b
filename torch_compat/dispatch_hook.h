// Hands a thread's operator calls to a function, below autograd and autocast and above the back
// ends. Torch must take the same paths as it does without the hook. That rules out a dispatch mode,
// under which composite operators treat every tensor as a subclass.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace c10 {
class OperatorHandle;
}

namespace stepgraph {

/// Whether its kernels were registered from Python, as those of `torch.library.custom_op` are.
bool is_written_in_python(const c10::OperatorHandle& op);

/// Backward runs on the hooked thread too, so cuDNN's plans, which belong to a thread, are ready on
/// the one that captures.
class DispatchHook {
 public:
  /// To run the call, it redispatches with `below`. Its own calls pass unseen.
  using Handler = std::function<void(const c10::OperatorHandle& op, c10::DispatchKeySet below,
                                     std::vector<c10::IValue>& stack)>;

  /// A thread has at most one at a time.
  explicit DispatchHook(Handler handle);
  ~DispatchHook();
  DispatchHook(const DispatchHook&) = delete;
  DispatchHook& operator=(const DispatchHook&) = delete;

  static bool active();
  /// Whether it is active on this thread, and not paused.
  static bool sees_calls();

  /// Whether Python has a dispatch mode on.
  static bool is_under_mode();
  static bool is_under_fake_mode_alone();
  /// For a handler: hands the call to its tensors' `__torch_dispatch__`, whose own calls are seen.
  static void call_subclass(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack);

  /// While it lives, this thread's calls pass unseen.
  struct Pause {
    Pause();
    c10::impl::ExcludeDispatchKeyGuard key;
  };
  /// While it lives, a handler's own calls are seen.
  struct Resume {
    Resume();
    c10::impl::ForceDispatchKeyGuard keys;
  };

  /// While it lives, this thread is as a new one: it has no hook, and none of torch's modes.
  class Suspend {
   public:
    Suspend();
    ~Suspend();
    Suspend(const Suspend&) = delete;
    Suspend& operator=(const Suspend&) = delete;

   private:
    const Handler* handler_;
    c10::InferenceMode no_inference_{false};
    c10::AutoGradMode no_gradients_{false};
    c10::impl::ForceDispatchKeyGuard keys_;
    std::optional<c10::impl::TorchDispatchModeTLS> modes_;  // if any were on
  };

 private:
  Handler handle_;
  bool multithreading_;
  c10::impl::IncludeDispatchKeyGuard key_;
};

}  // namespace stepgraph
