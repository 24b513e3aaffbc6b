#pragma once

#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

namespace torch::optim {
class Optimizer;
}

namespace stepgraph {

class AdoptedOptimizer;

/// For a loss that was scaled, as in fp16. Each is one number on the device.
struct UpdateOptions {
  at::Tensor grad_scale;  ///< the gradients are divided by it first
  at::Tensor found_inf;   ///< unless it is 0, no weight, moment or count on the device changes
};

// Each of these works eagerly and in a compiled step, and none waits for the GPU.

/// What `optimizer.step()` does, with stepgraph's kernels, for the optimizers in kinds/. The state
/// is the optimizer's own, so its `step()`, `torch::save` and `torch::load` go on working.
void update(torch::optim::Optimizer& optimizer);
/// The same for another language's optimizer.
void update(const std::shared_ptr<AdoptedOptimizer>& optimizer, const UpdateOptions& options = {});

/// Scales the gradients so that their norm, all together, is at most `max_norm`. Returns the norm
/// that they had, on their device.
at::Tensor clip_grad_norm(at::TensorList parameters, double max_norm);
/// The same with a limit on the device, which may change between replays.
at::Tensor clip_grad_norm(at::TensorList parameters, const at::Tensor& max_norm);

/// The gradients of those parameters that have one.
std::vector<at::Tensor> gradients_of(at::TensorList parameters);

}  // namespace stepgraph
