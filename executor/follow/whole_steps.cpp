// The gates before a followed step's updates, and how many steps they have let through.
#include "stepgraph/executor/follow/follower.h"
#include "stepgraph/support/error.h"

namespace stepgraph {

void Follower::note_update(Update update) {
  if (update.gated) history_.note_gate(update.gated);
  if (recorders_ > 0) updates_.push_back(std::move(update));
}

UpdateGuard Follower::guard_for(at::TensorList parameters) {
  const auto gates = [&] {
    const DispatchHook::Suspend unseen;
    if (!gates_.defined()) gates_ = UpdateGuard::make_gates(device());
    return gates_;
  };
  return UpdateGuard::of_call(gates, parameters, stock_.has_cpu_ranks() && device().is_cpu(),
                              stock_.watcher().get());
}

void Follower::synchronize() {
  cache_->queue().drain();
  if (device().is_cuda()) c10::cuda::getCurrentCUDAStream(device().index()).synchronize();
}

Damage Follower::recover() {
  const DispatchHook::Suspend unseen;
  return history_.assess(cache_->queue(), gates_);
}

int64_t Follower::whole_steps() {
  try {
    synchronize();
  } catch (const CollectiveError&) {
    // Ignore it: what counts is what it has left.
  }
  // A collective that fails eagerly only leaves its call unfinished.
  const bool has_failed =
      has_any_communicator_failed() ||
      (history_.is_open() && current() != this && (stock_.has_cpu_ranks() || stock_.watcher()));
  const Damage damage = has_failed ? recover() : history_.damage();
  if (!damage.torn.empty()) throw Error(damage.str());
  return damage.whole_steps;
}

}  // namespace stepgraph
