#include "stepgraph/graphs/plan/timeline.h"

#include <algorithm>
#include <map>

#include <nlohmann/json.hpp>

#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

Edges predecessors(const Schedule& schedule) {
  Edges before = schedule.waits;
  std::vector<int> tails(schedule.streams.size(), -1);
  for (int node = 0; node < std::ssize(before); ++node) {
    const int tail = std::exchange(tails[schedule.stream_of[node]], node);
    if (tail >= 0) before[node].push_back(tail);
  }
  return before;
}

void start_in_turn(std::vector<Timeline::Call>& calls) {
  std::multimap<double, Interval*> by_end;
  for (Timeline::Call& call : calls) by_end.emplace(call.time.end, &call.time);
  double last = 0;
  for (const auto& [end, time] : by_end) time->start = std::exchange(last, end);
}

std::vector<Interval> exposed_intervals(const std::vector<Timeline::Call>& calls) {
  struct Change {
    int collectives = 0;
    int others = 0;
  };
  std::map<double, Change> changes;
  for (const Timeline::Call& call : calls) {
    const auto kind = call.collective ? &Change::collectives : &Change::others;
    ++(changes[call.time.start].*kind);
    --(changes[call.time.end].*kind);
  }
  std::vector<Interval> exposed;
  Change running;
  bool open = false;
  for (const auto& [time, change] : changes) {
    if (open) exposed.back().end = time;
    running = {running.collectives + change.collectives, running.others + change.others};
    const bool is_exposed = running.collectives > 0 && running.others == 0;
    if (is_exposed && !open) exposed.push_back({time, time});
    open = is_exposed;
  }
  return exposed;
}

}  // namespace

Timeline make_timeline(const Plan& plan, std::span<const int64_t> readings, bool in_turn) {
  const auto time_of = [&](size_t reading) {
    return static_cast<double>(readings[reading] - readings[first_readings - 1]) / 1e3;
  };
  Timeline timeline{.reading_us = -time_of(0)};
  for (const NamedStream& stream : plan.schedule.streams) timeline.streams.push_back(stream.name);
  const Edges before = predecessors(plan.schedule);
  std::vector<Timeline::Call>& calls = timeline.calls;
  for (size_t index = 0; index < before.size(); ++index) {
    const Node& node = plan.program.nodes[index];
    Interval time;
    for (const int earlier : before[index])
      time.start = std::max(time.start, calls[earlier].time.end);
    time.end = std::max(time.start, time_of(first_readings + index));
    calls.push_back({node.title(), node.scope, plan.schedule.stream_of[index], time, node.backward,
                     node.effect == Effect::collective});
    timeline.total_us = std::max(timeline.total_us, time.end);
  }
  if (in_turn) start_in_turn(calls);

  const auto lengths = mapped(calls, [](const Timeline::Call& call) { return call.time.length(); });
  const std::vector<bool> critical = critical_path(before, lengths);
  for (size_t index = 0; index < calls.size(); ++index) calls[index].critical = critical[index];
  timeline.exposed = exposed_intervals(calls);
  return timeline;
}

std::string to_trace(const Timeline& timeline) {
  using nlohmann::json;
  json events = json::array();
  std::vector<std::string> lanes = timeline.streams;
  const auto add = [&](const std::string& name, size_t lane, Interval time, json details) {
    events.push_back({{"ph", "X"},
                      {"pid", 1},
                      {"tid", lane + 1},
                      {"name", name},
                      {"ts", time.start},
                      {"dur", time.length()},
                      {"args", std::move(details)}});
  };
  const size_t critical_lane = lanes.size();
  lanes.emplace_back("critical path");
  if (!timeline.exposed.empty()) lanes.emplace_back("exposed communication");
  for (const Timeline::Call& call : timeline.calls) {
    const std::string name = call.scope.empty() ? call.title : call.scope + ": " + call.title;
    const json details{
        {"layer", call.scope}, {"backward", call.backward}, {"critical", call.critical}};
    add(name, call.stream, call.time, details);
    if (call.critical) add(name, critical_lane, call.time, details);
  }
  for (const Interval time : timeline.exposed)
    add("exposed", critical_lane + 1, time, json::object());
  for (size_t lane = 0; lane < lanes.size(); ++lane) {
    events.push_back({{"ph", "M"},
                      {"pid", 1},
                      {"tid", lane + 1},
                      {"name", "thread_name"},
                      {"args", {{"name", lanes[lane]}}}});
  }
  return json{{"traceEvents", std::move(events)}, {"displayTimeUnit", "ns"}}.dump(
      -1, ' ', false, json::error_handler_t::replace);
}

}  // namespace stepgraph
