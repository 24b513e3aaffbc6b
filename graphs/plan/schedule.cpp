#include "stepgraph/graphs/plan/schedule.h"

#include <algorithm>
#include <map>
#include <random>
#include <utility>

#include <fmt/format.h>

#include "stepgraph/graphs/plan/cost.h"
#include "stepgraph/graphs/plan/custom.h"
#include "stepgraph/graphs/plan/progress.h"
#include "stepgraph/graphs/program/collectives.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

constexpr int main_stream = 0;
constexpr int comm_stream = 1;
constexpr std::string_view background_name = "background";

// Keeps the critical path alone on the main stream, and spreads the rest over side streams. In a
// graph a stream is only a chain of edges, so the best one for a node adds no edge at all.
class Spreader {
 public:
  Spreader(const Program& program, const Edges& before, const Schedule& schedule, int first_side)
      : before_(before),
        first_side_(first_side),
        costs_(mapped(program.nodes, estimate_microseconds)),
        tails_(schedule.streams.size(), -1),
        finish_(before.size()) {
    std::vector<double> urgent = costs_;
    for (size_t node = 0; node < urgent.size(); ++node) {
      if (is_background(program.nodes[node])) urgent[node] = 0;
    }
    critical_ = critical_path(before, urgent);
    side_end_ =
        static_cast<int>(tails_.size()) - (schedule.streams.back().name == background_name ? 1 : 0);
  }

  int choose(int node, int given, const ProgressKeeper& progress) {
    const int stream =
        given == main_stream && !critical_[node] ? side_stream(node, progress) : given;
    double start = finish_of(tails_[stream]);
    for (const int earlier : before_[node]) start = std::max(start, finish_[earlier]);
    finish_[node] = start + costs_[node];
    tails_[stream] = node;
    return stream;
  }

 private:
  double finish_of(int node) const { return node < 0 ? 0 : finish_[node]; }

  int side_stream(int node, const ProgressKeeper& progress) const {
    Progress ended = progress.origin();
    for (const int earlier : before_[node]) advance(ended, progress.after(earlier));
    int free = -1;  // of the streams that this node waits for anyway, the one used last
    int soonest = first_side_;
    for (int stream = first_side_; stream < side_end_; ++stream) {
      if (ended[stream] >= tails_[stream] && (free < 0 || tails_[stream] > tails_[free])) {
        free = stream;
      }
      if (finish_of(tails_[stream]) < finish_of(tails_[soonest])) soonest = stream;
    }
    return free >= 0 ? free : soonest;
  }

  const Edges& before_;
  int first_side_;
  std::vector<double> costs_;
  std::vector<bool> critical_;
  std::vector<int> tails_;
  std::vector<double> finish_;
  int side_end_ = 0;
};

// Blocks of one priority start in turn, so a long call would hold up any other that had its own.
void make_room_for_background(const Program& program, int first_side, Schedule& schedule) {
  const int last = static_cast<int>(schedule.streams.size()) - 1;
  if (last == first_side || std::ranges::none_of(program.nodes, is_background)) return;
  for (NamedStream& stream : schedule.streams) {
    stream.priority = stream.priority == Priority::low ? Priority::normal : Priority::high;
  }
  schedule.streams.back() = {std::string(background_name), Priority::low};
  for (size_t node = 0; node < program.nodes.size(); ++node) {
    if (is_background(program.nodes[node])) schedule.stream_of[node] = last;
  }
}

// Each communicator's collectives are a chain on a stream. A gate stands in all chains.
void part_communicators(const Program& program, Priority priority, Edges& before,
                        Schedule& schedule) {
  std::map<CommunicatorKey, int> last_of;
  int last_gate = -1;
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    if (program.nodes[node].effect != Effect::collective) continue;
    if (last_gate >= 0) before[node].push_back(last_gate);
    const std::optional<CommunicatorKey> own = communicator_of(program.nodes[node]);
    if (!own) {
      for (const auto& [communicator, last] : last_of) before[node].push_back(last);
      last_gate = node;
    } else if (const auto [last, is_new] = last_of.try_emplace(*own, node); !is_new) {
      before[node].push_back(last->second);
      schedule.stream_of[node] = schedule.stream_of[std::exchange(last->second, node)];
    } else if (last_of.size() > 1) {
      schedule.stream_of[node] = static_cast<int>(schedule.streams.size());
      schedule.streams.push_back({fmt::format("{}{}", comm_stream_name, last_of.size()), priority});
    }
  }
}

void drop_unused_streams(Schedule& schedule) {
  std::vector<bool> used(schedule.streams.size());
  used[main_stream] = true;
  for (const int stream : schedule.stream_of) used[stream] = true;
  std::vector<int> number(used.size());
  std::vector<NamedStream> kept;
  for (size_t stream = 0; stream < used.size(); ++stream) {
    number[stream] = static_cast<int>(kept.size());
    if (used[stream]) kept.push_back(schedule.streams[stream]);
  }
  schedule.streams = std::move(kept);
  for (int& stream : schedule.stream_of) stream = number[stream];
}

}  // namespace

std::vector<bool> critical_path(const Edges& before, const std::vector<double>& costs) {
  std::vector<double> finish(costs.size());
  std::vector<int> latest(costs.size(), -1);
  for (size_t node = 0; node < costs.size(); ++node) {
    const auto last = std::ranges::max_element(before[node], {}, [&](int n) { return finish[n]; });
    if (last != before[node].end()) latest[node] = *last;
    finish[node] = costs[node] + (latest[node] < 0 ? 0 : finish[latest[node]]);
  }
  std::vector<bool> critical(costs.size());
  if (costs.empty()) return critical;
  for (auto node = static_cast<int>(std::ranges::max_element(finish) - finish.begin()); node >= 0;
       node = latest[node]) {
    critical[node] = true;
  }
  return critical;
}

Schedule schedule_streams(Program& program, const StreamOptions& options) {
  if (options.max_streams < 1 || options.max_streams > stream_limit) {
    throw InputError(fmt::format("max_streams is {}. Choose a number from 1 to {}.",
                                 options.max_streams, stream_limit));
  }
  Schedule schedule{.streams = {{std::string(main_stream_name), Priority::normal},
                                {std::string(comm_stream_name), options.comm_priority}}};
  const bool custom = options.topology == Topology::custom;
  const bool overlaps =
      options.overlaps_communicators && !custom && options.topology != Topology::serial;
  Edges before = dependencies(program, !overlaps);
  if (custom) apply_orderings(program, before, options.orderings, schedule);
  for (const Node& node : program.nodes) {
    const bool apart = node.effect == Effect::collective && options.topology != Topology::serial;
    schedule.stream_of.push_back(apart ? comm_stream : main_stream);
  }
  if (overlaps) part_communicators(program, options.comm_priority, before, schedule);
  if (custom) apply_placements(program, options, schedule);

  std::optional<Spreader> spreader;
  if ((options.topology == Topology::parallel || options.topology == Topology::measured) &&
      options.max_streams > 1) {
    const auto first_side = static_cast<int>(schedule.streams.size());
    for (int side = 1; side < options.max_streams; ++side) {
      schedule.streams.push_back({fmt::format("side{}", side), Priority::low});
    }
    make_room_for_background(program, first_side, schedule);
    spreader.emplace(program, before, schedule, first_side);
  }

  schedule.waits.resize(program.nodes.size());
  ProgressKeeper progress(schedule);
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    int& stream = schedule.stream_of[node];
    if (spreader) stream = spreader->choose(node, stream, progress);
    progress.begin_node();
    progress.wait_for(before[node]);
    progress.end_node();
  }
  drop_unused_streams(schedule);
  return schedule;
}

std::vector<int> sample_order(const Schedule& schedule, uint64_t seed) {
  const size_t count = schedule.stream_of.size();
  Edges queues(schedule.streams.size());
  for (int node = static_cast<int>(count) - 1; node >= 0; --node) {
    queues[schedule.stream_of[node]].push_back(node);
  }
  // Streams get very different speeds, so that one runs as far ahead of another as it may.
  std::mt19937_64 random(seed);
  std::vector<uint64_t> speeds(queues.size());
  for (uint64_t& speed : speeds) speed = uint64_t{1} << (random() % 10);

  std::vector<bool> done(count);
  std::vector<int> order;
  while (order.size() < count) {
    size_t chosen = 0;
    uint64_t total = 0;
    for (size_t stream = 0; stream < queues.size(); ++stream) {
      if (queues[stream].empty()) continue;
      const std::vector<int>& waits = schedule.waits[queues[stream].back()];
      if (!std::ranges::all_of(waits, [&](int node) { return done[node]; })) continue;
      total += speeds[stream];
      if (random() % total < speeds[stream]) chosen = stream;
    }
    order.push_back(queues[chosen].back());
    queues[chosen].pop_back();
    done[order.back()] = true;
  }
  return order;
}

}  // namespace stepgraph
