#include "stepgraph/executor/optim/guard.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <unordered_set>

#include <ATen/ATen.h>

#include "stepgraph/collectives/engine/engine.h"
#include "stepgraph/collectives/operators.h"
#include "stepgraph/collectives/step.h"
#include "stepgraph/kernels/device/gates.cuh"

namespace stepgraph {
namespace {

std::mutex followers_mutex;
std::map<int64_t, std::unordered_set<const c10::TensorImpl*>> followers;  // by communicator

// A failed one is returned once more, and then forgotten.
std::vector<std::shared_ptr<Communicator>> followed_by(at::TensorList parameters) {
  std::vector<std::shared_ptr<Communicator>> found;
  const std::vector<std::shared_ptr<Communicator>> all = Communicator::all();
  const std::scoped_lock lock(followers_mutex);
  std::erase_if(followers, [&](const auto& entry) {
    const auto communicator = std::ranges::find(all, entry.first, &Communicator::id);
    if (communicator == all.end() || (*communicator)->engine().closed()) return true;
    const auto follows = [&](const at::Tensor& p) {
      return entry.second.contains(p.unsafeGetTensorImpl());
    };
    if (std::ranges::none_of(parameters, follows)) return false;
    return found.emplace_back(*communicator)->engine().health()->failing();
  });
  return found;
}

}  // namespace

at::Tensor UpdateGuard::make_gates(c10::Device device) {
  constexpr int64_t counts = sizeof(device::Gates) / sizeof(int64_t);
  return at::zeros({counts}, at::dtype(at::kLong).device(device));
}

UpdateGuard UpdateGuard::of_step(at::Tensor gates, at::TensorList parameters) {
  for (const auto& communicator : followed_by(parameters)) {
    if (!communicator->engine().health()->failing()) DryRun::current()->use(communicator->id());
  }
  UpdateGuard guard;
  for (const auto& [id, use] : DryRun::current()->uses()) {
    if (use.communicator->has_peers()) guard.communicators_.push_back(id);
  }
  if (!guard.communicators_.empty()) guard.gates_ = std::move(gates);
  return guard;
}

UpdateGuard UpdateGuard::of_eager(at::TensorList parameters) {
  if (!parameters[0].is_cuda()) return {};
  return of_call([&] { return make_gates(parameters[0].device()); }, parameters);
}

UpdateGuard UpdateGuard::of_call(const std::function<at::Tensor()>& gates,
                                 at::TensorList parameters, bool always,
                                 const Communicator* stock) {
  UpdateGuard guard;
  if (stock != nullptr && !stock->engine().closed()) {
    stock->check();
    guard.communicators_.push_back(stock->id());
  }
  for (const auto& communicator : followed_by(parameters)) {
    communicator->check();
    guard.communicators_.push_back(communicator->id());
  }
  if (always || !guard.communicators_.empty()) guard.gates_ = gates();
  return guard;
}

void UpdateGuard::follow(const Communicator& communicator, at::TensorList parameters) {
  const std::scoped_lock lock(followers_mutex);
  auto& known = followers[communicator.id()];
  for (const at::Tensor& parameter : parameters) known.insert(parameter.unsafeGetTensorImpl());
}

std::optional<at::Tensor> UpdateGuard::issue() const {
  if (!gates_.defined()) return std::nullopt;
  call_gate(gates_, communicators_);
  return gates_;
}

}  // namespace stepgraph
