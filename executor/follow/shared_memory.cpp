// The memory that a step's graphs share: its size, and when it goes back to torch.
#include <algorithm>
#include <numeric>

#include <ATen/ATen.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "stepgraph/executor/follow/segment_cache.h"
#include "stepgraph/torch_compat/allocator_hook.h"

namespace stepgraph {
namespace {

constexpr int64_t least_worth_saving = int64_t{32} << 20;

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

ArenaBytes bytes_in(const Segments& segments) {
  return {total_of(segments[value_region]), total_of(segments[workspace_region])};
}

MemoryPlan arena_blocks(const ArenaBytes& bytes, c10::Device device) {
  MemoryPlan plan;
  plan.segments[value_region] = blocks_for(bytes[value_region], device);
  if (bytes[workspace_region] > 0) plan.segments[workspace_region] = {bytes[workspace_region]};
  return plan;
}

}  // namespace

bool SegmentCache::takes(const Segment& segment, const at::Tensor& inputs) {
  return segment.graph && &memory_.inputs_for(segment.graph->input_bytes()) == &inputs;
}

void SegmentCache::give_up_inputs(at::Tensor& inputs) {
  for (const auto& segment : compiled_) {
    if (takes(*segment, inputs)) segment->graph->release();
  }
  inputs.reset();
}

// With room to spare, since each growth costs the other graphs a capture.
void SegmentCache::make_room_for_inputs(int64_t bytes) {
  at::Tensor& inputs = memory_.inputs_for(bytes);
  if (inputs.defined() && inputs.numel() >= bytes) return;
  give_up_inputs(inputs);
  const int64_t spare = std::clamp<int64_t>(bytes, int64_t{1} << 16, int64_t{4} << 20);
  inputs = at::empty({bytes + spare}, at::dtype(at::kByte).device(device()));
}

// While shapes are new, the update is a graph of its own, with all gradients as its inputs.
void SegmentCache::drop_idle_inputs() {
  if (!memory_.large_inputs.defined() || clock_ % idle_runs_ != 0) return;
  const auto needs_them = [&](const auto& segment) {
    return clock_ - segment->last_used < idle_runs_ && takes(*segment, memory_.large_inputs);
  };
  if (std::ranges::any_of(compiled_, needs_them)) return;
  queue_.drain();
  give_up_inputs(memory_.large_inputs);
  idle_runs_ *= 2;
}

// The comparison runs eager's calls, which need about as much as the arena has. Giving that up
// costs each graph a capture.
bool SegmentCache::stands_in_eagers_way() const {
  constexpr int64_t small = int64_t{32} << 20;
  constexpr size_t few = 4;
  const int64_t bytes = most_needed_[value_region];
  return device().is_cuda() && bytes > small &&
         (compiled_.size() <= few || spare_bytes(device()) < 3 * bytes);
}

void SegmentCache::give_up_arena() {
  for (const auto& segment : compiled_) {
    if (segment->graph) segment->graph->release();
  }
  memory_.arena = Arena(device());
  if (device().is_cuda()) c10::cuda::CUDACachingAllocator::emptyCache();
}

bool SegmentCache::lend_arena() {
  if (is_running_ || bytes_in(memory_.arena.segments()) == ArenaBytes{}) return false;
  queue_.drain();
  give_up_arena();
  return true;
}

// Null unless it makes the arena much larger than the optimised ones need it.
const Segment* SegmentCache::largest_plain() const {
  const Segment* largest = nullptr;
  int64_t optimised = 0;
  for (const auto& each : compiled_) {
    const int64_t bytes = each->needs[value_region];
    if (each->is_optimised || each->needs_real_ranks) {
      optimised = std::max(optimised, bytes);
    } else if (largest == nullptr || bytes > largest->needs[value_region]) {
      largest = each.get();
    }
  }
  const int64_t allowed = optimised + std::max(optimised / 5, least_worth_saving);
  return largest != nullptr && largest->needs[value_region] > allowed ? largest : nullptr;
}

// An arena that has grown by a piece is given up for one that is as large as any graph needs. So is
// one that has become too large, once no more graphs are due to shrink.
void SegmentCache::share_memory(Segment& newest, const Segments& before) {
  const Segments after = memory_.arena.segments();
  const bool was_empty = bytes_in(before) == ArenaBytes{};
  newest.needs = bytes_in(was_empty ? after : newest.graph->needs());
  ArenaBytes wanted{};
  for (const auto& each : compiled_)
    std::ranges::transform(wanted, each->needs, wanted.begin(), std::ranges::max);
  const bool shrinks = largest_plain() == nullptr &&
                       most_needed_[value_region] - wanted[value_region] > least_worth_saving;
  if (after == before && !was_empty && !shrinks) return;
  most_needed_ = wanted;
  if (arena_blocks(wanted, device()).segments == after) return;
  give_up_arena();
  memory_.arena.grow(arena_blocks(wanted, device()));
}

void SegmentCache::take_memory_back(const SegmentGraph& graph) {
  make_room_for_inputs(graph.input_bytes());
  if (bytes_in(memory_.arena.segments()) == ArenaBytes{})
    memory_.arena.grow(arena_blocks(most_needed_, device()));
}

}  // namespace stepgraph
