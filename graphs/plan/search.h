// Which candidates the topology `measured` tries, and which it takes.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "stepgraph/graphs/plan/schedule.h"

namespace stepgraph {

struct Candidate {
  Topology topology = Topology::parallel;  ///< a fixed one
  int max_streams = 1;
  Priority side_priority = Priority::low;
  Priority comm_priority = Priority::high;
  int64_t bucket_bytes = 0;
  bool measures_calls = false;  ///< the scheduler goes by each call's measured time

  bool operator==(const Candidate&) const = default;
};

struct SearchSpace {
  Candidate given;  ///< `parallel` with the caller's options
  bool has_collectives = false;
  bool may_change_buckets = false;
};

struct SearchResult {
  Candidate candidate;
  std::vector<TimedCandidate> trials;
};

/// Times the fixed topologies, and then changes one setting of the best so far at a time, for as
/// long as `has_time` says. It leaves the best fixed one only for a gain that it has seen twice.
SearchResult search(const SearchSpace& space, const std::function<double(const Candidate&)>& time,
                    const std::function<bool()>& has_time);

}  // namespace stepgraph
