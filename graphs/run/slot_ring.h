#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/run/calls.h"
#include "stepgraph/graphs/run/runner.h"
#include "stepgraph/kernels/transfer.h"
#include "stepgraph/support/cuda.h"

namespace stepgraph {

/// Carries what changes with each replay into a graph without another launch: where the inputs and
/// outputs are, the random state and the host values. The host fills the next slot of a ring in
/// pinned memory, and the graph's first kernel fetches that slot.
class SlotRing {
 public:
  SlotRing(const Program& program, const Bindings& bindings, const Calls& calls, int slots);

  /// Where the graph's random kernels find each generator's seed and offset.
  const at::Tensor& random_words() const { return random_words_; }

  void launch_loads(cudaStream_t stream) const;
  /// Optional, after the loads and off the critical path.
  void launch_fetch_ahead(cudaStream_t stream) const;
  void launch_stores(cudaStream_t stream) const;

  /// Fills the next slot, and moves the generators on as the eager step would.
  void fill(const Addresses& inputs, const Addresses& outputs);
  /// Call it once the graph has been launched on the slot that was filled.
  void advance();

 private:
  unsigned long long* next_slot() const;

  const Program& program_;
  const Bindings& bindings_;
  at::Tensor random_words_;
  at::Tensor on_device_;
  std::vector<device::TransferItem> loads_;
  std::vector<device::TransferItem> stores_;
  PinnedMemory memory_;
  device::Ring ring_{};
  uint64_t launches_ = 0;
};

}  // namespace stepgraph
