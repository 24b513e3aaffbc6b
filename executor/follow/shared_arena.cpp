#include "stepgraph/executor/follow/shared_arena.h"

#include <numeric>

#include "stepgraph/torch_compat/allocator_hook.h"

namespace stepgraph {
namespace {

int64_t total_of(const std::vector<int64_t>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
}

// An optimizer's state is made in the gaps that the first step's activations have left, and keeps
// the rest of those from going back to the GPU. So an arena takes them before any new memory.
std::vector<int64_t> blocks_for(int64_t bytes, c10::Device device) {
  constexpr int64_t least_gap = int64_t{16} << 20;
  std::vector<int64_t> blocks =
      device.is_cuda() ? free_blocks(device.index()) : std::vector<int64_t>();
  std::erase_if(blocks, [&](int64_t gap) {
    if (gap < least_gap || gap > bytes) return true;
    bytes -= gap;
    return false;
  });
  if (bytes > 0) blocks.push_back(bytes);
  return blocks;
}

}  // namespace

ArenaBytes bytes_in(const Segments& segments) {
  return {total_of(segments[value_region]), total_of(segments[workspace_region])};
}

MemoryPlan arena_blocks(const ArenaBytes& bytes, c10::Device device) {
  MemoryPlan plan;
  plan.segments[value_region] = blocks_for(bytes[value_region], device);
  if (bytes[workspace_region] > 0) plan.segments[workspace_region] = {bytes[workspace_region]};
  return plan;
}

}  // namespace stepgraph
