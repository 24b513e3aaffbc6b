// When each call of one replay ran.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "stepgraph/graphs/plan/plan.h"

namespace stepgraph {

/// In microseconds from the start of the replay.
struct Interval {
  double start = 0;
  double end = 0;

  double length() const { return end - start; }
};

struct Timeline {
  struct Call {
    std::string title;
    std::string scope;
    int stream = 0;
    /// From the end of the last call that it waits for, so with any wait for room on the GPU.
    Interval time;
    bool backward = false;
    bool collective = false;
    bool critical = false;  ///< on the longest chain of calls that wait for each other
  };

  std::vector<std::string> streams;
  std::vector<Call> calls;        ///< by node
  std::vector<Interval> exposed;  ///< where nothing but collectives ran
  double total_us = 0;
  double reading_us = 0;  ///< what reading the clock adds to each call
};

/// A runner reads the clock this often before the first call, and then once after each.
inline constexpr int first_readings = 2;

/// `readings` are in nanoseconds. With `in_turn`, the calls ran one at a time.
Timeline make_timeline(const Plan& plan, std::span<const int64_t> readings, bool in_turn);

/// As JSON in the Trace Event format, which Perfetto opens.
std::string to_trace(const Timeline& timeline);

}  // namespace stepgraph
