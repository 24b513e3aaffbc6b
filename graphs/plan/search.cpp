#include "stepgraph/graphs/plan/search.h"

#include <algorithm>

#include <fmt/format.h>

#include "stepgraph/support/text.h"

namespace stepgraph {
namespace {

constexpr double worthwhile = 0.99;  // a later candidate has to win by more than noise

std::string describe(const Candidate& candidate, const Candidate& given) {
  std::string name(name_of(candidate.topology));
  if (candidate.measures_calls) name += ", by measured times";
  if (candidate.max_streams != given.max_streams)
    name += fmt::format(", {} streams", candidate.max_streams);
  if (candidate.side_priority != given.side_priority) {
    name += fmt::format(", side streams at {} priority", name_of(candidate.side_priority));
  }
  if (candidate.comm_priority != given.comm_priority) {
    name += fmt::format(", collectives at {} priority", name_of(candidate.comm_priority));
  }
  if (candidate.bucket_bytes != given.bucket_bytes)
    name += ", buckets of " + format_bytes(candidate.bucket_bytes);
  return name;
}

Candidate in_parallel(Candidate candidate) {
  candidate.topology = Topology::parallel;
  return candidate;
}

}  // namespace

SearchResult search(const SearchSpace& space, const std::function<double(const Candidate&)>& time,
                    const std::function<bool()>& has_time) {
  const Candidate& given = space.given;
  std::vector<Candidate> tried;
  std::vector<TimedCandidate> trials;
  size_t best = 0;
  const auto beats = [&](size_t one, size_t other) {
    return trials[one].microseconds < worthwhile * trials[other].microseconds;
  };
  const auto attempt = [&](const Candidate& candidate) {
    tried.push_back(candidate);
    trials.push_back({describe(candidate, given), time(candidate)});
    if (beats(tried.size() - 1, best)) best = tried.size() - 1;
  };
  const auto vary = [&]<typename T>(Candidate candidate, T Candidate::* setting, T value) {
    candidate.*setting = value;
    if (std::ranges::count(tried, candidate) == 0 && has_time()) attempt(candidate);
  };

  for (const Topology topology : {Topology::parallel, Topology::serial, Topology::overlap}) {
    Candidate candidate = given;
    candidate.topology = topology;
    if (topology != Topology::overlap || space.has_collectives) attempt(candidate);
  }
  const size_t fixed = best;

  if (given.max_streams != 1) {
    vary(in_parallel(tried[best]), &Candidate::measures_calls, true);
    for (const int streams : {4, 2, 8}) {
      if (streams >= given.max_streams) continue;
      vary(in_parallel(tried[best]), &Candidate::max_streams, streams);
    }
    vary(in_parallel(tried[best]), &Candidate::side_priority,
         given.side_priority == Priority::low ? Priority::normal : Priority::low);
  }
  if (space.has_collectives && space.may_change_buckets) {
    vary(tried[best], &Candidate::bucket_bytes, std::max<int64_t>(given.bucket_bytes / 4, 1));
    vary(tried[best], &Candidate::bucket_bytes, given.bucket_bytes * 4);
  }
  if (space.has_collectives && tried[best].topology != Topology::serial) {
    vary(tried[best], &Candidate::comm_priority,
         given.comm_priority == Priority::high ? Priority::normal : Priority::high);
  }

  if (best != fixed) {
    for (const size_t i : {fixed, best}) trials[i].microseconds = time(tried[i]);
    if (!beats(best, fixed)) best = fixed;
  }
  trials[best].chosen = true;
  return {tried[best], std::move(trials)};
}

}  // namespace stepgraph
