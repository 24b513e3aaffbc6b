#pragma once

#include <cstdint>
#include <optional>

namespace stepgraph {

/// Dynamic loss scaling. Each setting means what it does in PyTorch's GradScaler.
struct LossScaling {
  double initial = 65536;
  double growth = 2;
  double backoff = 0.5;
  int64_t growth_every = 2000;
};

struct GuardOptions {
  std::optional<LossScaling> loss_scaling;
  std::optional<double> skip_above;  ///< a norm of all gradients, before clipping
  std::optional<double> clip;
};

}  // namespace stepgraph
