#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

namespace stepgraph {

class Communicator;

/// Calls an update off, on the device, if a collective before it was aborted. The host cannot do
/// that, since it has queued the update long before.
class UpdateGuard {
 public:
  /// A new device::Gates.
  static at::Tensor make_gates(c10::Device device);

  /// Notes that this communicator reduces these parameters' gradients, in whatever step or none.
  static void follow(const Communicator& communicator, at::TensorList parameters);

  /// In a step that is being compiled: for the communicators that it has used so far, and those
  /// that the parameters follow.
  static UpdateGuard of_step(at::Tensor gates, at::TensorList parameters);
  /// Outside one: for the latter. Throws CollectiveError, once, for one that has failed.
  static UpdateGuard of_eager(at::TensorList parameters);
  /// Likewise in a followed step, on the CPU too. `gates` is asked only if it needs them: with
  /// communicators, or `always`, so that they count the updates. `stock` speaks for all stock
  /// groups.
  static UpdateGuard of_call(const std::function<at::Tensor()>& gates, at::TensorList parameters,
                             bool always = false, const Communicator* stock = nullptr);

  /// Makes the call that decides, and returns what the updates look at. Nothing without peers.
  std::optional<at::Tensor> issue() const;

 private:
  at::Tensor gates_;
  std::vector<int64_t> communicators_;
};

}  // namespace stepgraph
