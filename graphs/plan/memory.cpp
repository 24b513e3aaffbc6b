#include "stepgraph/graphs/plan/memory.h"

#include <algorithm>
#include <numeric>

#include "stepgraph/graphs/plan/heap.h"

namespace stepgraph {
namespace {

constexpr int64_t mebibyte = int64_t{1} << 20;
constexpr int64_t large_scratch = mebibyte;

// What running on several streams may cost beyond one stream's need. The workspace margin lets
// two cuBLAS calls run side by side on Hopper, where each takes 32 MiB.
constexpr int64_t value_margin = 8 * mebibyte;
constexpr int64_t value_margin_divisor = 50;
constexpr int64_t workspace_margin = 34 * mebibyte;

using Budgets = std::array<int64_t, 2>;

// What is taken and given back as one: a temporary, or the temporaries of a join.
struct Unit {
  int64_t bytes = 0;
  int last_node = -1;
  std::optional<Heap::Block> block;
  Progress uses;
};

class Placer {
 public:
  Placer(const Program& program, Schedule& schedule, const Survey& survey, const Segments& existing,
         const Budgets& budgets, bool as_on_one_stream = false)
      : program_(program),
        schedule_(schedule),
        survey_(survey),
        progress_(schedule),
        heaps_{Heap(existing[value_region], budgets[value_region], progress_.origin()),
               Heap(existing[workspace_region], budgets[workspace_region], progress_.origin())},
        as_on_one_stream_(as_on_one_stream),
        members_(program.buffers.size()),
        plan_{.segments = existing} {
    plan_.buffers.resize(program.buffers.size());
    plan_.allocations.resize(survey.size());
    form_units();
  }

  MemoryPlan run() && {
    for (node_ = 0; node_ < std::ssize(program_.nodes); ++node_) {
      progress_.begin_node();
      for (const int buffer : temporaries_[node_]) use(buffer);
      if (!survey_.empty()) place_allocations();
      for (const int buffer : temporaries_[node_]) release(units_[members_[buffer].unit]);
      progress_.end_node();
    }
    for (const Region region : {value_region, workspace_region}) {
      const int64_t grown = heaps_[region].new_segment_bytes();
      if (grown > 0) plan_.segments[region].push_back(grown);
    }
    return std::move(plan_);
  }

 private:
  struct Member {
    int unit = -1;
    int64_t offset = 0;
  };

  void add_unit(const std::vector<int>& buffers) {
    Unit unit{.uses = progress_.origin()};
    for (const int buffer : buffers) {
      members_[buffer] = {static_cast<int>(units_.size()), unit.bytes};
      unit.bytes += aligned(program_.buffers[buffer].bytes);
    }
    plan_.unshared_bytes += unit.bytes;
    units_.push_back(std::move(unit));
  }

  void form_units() {
    for (const auto& join : program_.joins) add_unit(join);
    for (int node = 0; node < std::ssize(program_.nodes); ++node) {
      std::vector<int>& used = temporaries_.emplace_back();
      for (const auto [buffer, writes] : accesses(program_.nodes[node])) {
        if (!program_.is_temporary(buffer) || program_.buffers[buffer].bytes == 0) continue;
        if (members_[buffer].unit < 0) add_unit({buffer});
        units_[members_[buffer].unit].last_node = node;
        used.push_back(buffer);
      }
    }
    for (const View& output : program_.outputs) {
      if (members_[output.buffer].unit >= 0) units_[members_[output.buffer].unit].last_node = -1;
    }
  }

  int stream() const { return schedule_.stream_of[node_]; }

  Heap::Block take(Region region, int64_t bytes) {
    if (as_on_one_stream_)
      return heaps_[region].take(bytes, Progress(schedule_.streams.size(), node_), true);
    return heaps_[region].take(bytes, progress_.now(), stream() == 0);
  }

  void use(int buffer) {
    Unit& unit = units_[members_[buffer].unit];
    if (!unit.block) unit.block = take(value_region, unit.bytes);
    if (!plan_.buffers[buffer]) {
      // Each member of a join waits by itself, since their first writers are not ordered.
      progress_.wait_for(unit.block->last_uses);
      plan_.buffers[buffer] = {value_region, unit.block->segment,
                               unit.block->offset + members_[buffer].offset};
    }
    unit.uses[stream()] = node_;
  }

  void release(Unit& unit) {
    if (unit.last_node != node_ || !unit.block) return;
    unit.block->last_uses = unit.uses;
    heaps_[value_region].give_back(*unit.block);
    unit.block.reset();
  }

  void place_allocations() {
    std::vector<std::pair<Region, Heap::Block>> scratch;
    for (const Allocation& allocation : survey_[node_]) {
      if (allocation.buffer) {
        plan_.allocations[node_].push_back(*plan_.buffers[*allocation.buffer]);
        continue;
      }
      const Region region = allocation.bytes >= large_scratch ? workspace_region : value_region;
      Heap::Block block = take(region, aligned(allocation.bytes));
      progress_.wait_for(block.last_uses);
      plan_.allocations[node_].push_back({region, block.segment, block.offset});
      block.last_uses = progress_.origin();
      block.last_uses[stream()] = node_;
      scratch.emplace_back(region, std::move(block));
    }
    for (const auto& [region, block] : scratch) heaps_[region].give_back(block);
  }

  const Program& program_;
  const Schedule& schedule_;
  const Survey& survey_;
  ProgressKeeper progress_;
  std::array<Heap, 2> heaps_;
  bool as_on_one_stream_;  // whatever waits that takes
  std::vector<Member> members_;
  std::vector<Unit> units_;
  std::vector<std::vector<int>> temporaries_;  // those that each node uses
  MemoryPlan plan_;
  int node_ = 0;
};

int64_t total(const std::vector<int64_t>& segments) {
  return std::accumulate(segments.begin(), segments.end(), int64_t{0});
}

}  // namespace

int64_t MemoryPlan::bytes(Region region) const {
  return total(segments[region]);
}

MemoryPlan place_memory(const Program& program, Schedule& schedule, const Survey& survey,
                        const Segments& existing) {
  Schedule one_stream{.streams = {NamedStream()},
                      .stream_of = std::vector<int>(program.nodes.size()),
                      .waits = std::vector<std::vector<int>>(program.nodes.size())};
  MemoryPlan least = Placer(program, one_stream, survey, existing, {}).run();
  if (schedule.streams.size() == 1) return least;

  Budgets budgets{};
  int64_t spare = std::max<int64_t>(schedule.room.value_or(INT64_MAX) - least.bytes(), 0);
  for (const Region region : {workspace_region, value_region}) {
    budgets[region] = least.bytes(region) - total(existing[region]);
    if (!existing[region].empty()) continue;  // the first variant has taken the margin
    const int64_t margin =
        region == value_region
            ? std::min(value_margin + least.bytes(region) / value_margin_divisor, spare)
            : std::min(workspace_margin, spare / 2);
    budgets[region] += margin;
    spare -= margin;
  }
  const Schedule given = schedule;
  MemoryPlan plan = Placer(program, schedule, survey, existing, budgets).run();
  // Other places leave other gaps, which no budget foresees.
  if (plan.bytes() <= std::max(schedule.room.value_or(INT64_MAX), least.bytes())) return plan;
  schedule = given;
  return Placer(program, schedule, survey, existing, {}, true).run();
}

int64_t bytes_on_one_stream(const Program& program) {
  Schedule one_stream{.streams = {NamedStream()}};
  return place_memory(program, one_stream).bytes();
}

}  // namespace stepgraph
