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

class Search {
 public:
  Search(const SearchSpace& space, const std::function<double(const Candidate&)>& time,
         const std::function<bool()>& has_time)
      : space_(space), time_(time), has_time_(has_time) {}

  SearchResult run() && {
    for (const Topology topology : {Topology::parallel, Topology::serial, Topology::overlap}) {
      Candidate fixed = space_.given;
      fixed.topology = topology;
      if (topology != Topology::overlap || space_.has_collectives) attempt(fixed);
    }
    const size_t fixed = best_;
    vary_streams();
    if (space_.has_collectives) vary_collectives();
    if (best_ != fixed) {
      for (const size_t i : {fixed, best_}) trials_[i].microseconds = time_(tried_[i]);
      if (!beats(best_, fixed)) best_ = fixed;
    }
    trials_[best_].chosen = true;
    return {tried_[best_], std::move(trials_)};
  }

 private:
  bool beats(size_t one, size_t other) const {
    return trials_[one].microseconds < worthwhile * trials_[other].microseconds;
  }

  void attempt(const Candidate& candidate) {
    tried_.push_back(candidate);
    trials_.push_back({describe(candidate, space_.given), time_(candidate)});
    if (beats(tried_.size() - 1, best_)) best_ = tried_.size() - 1;
  }

  void vary(const std::function<void(Candidate&)>& change) {
    Candidate candidate = tried_[best_];
    change(candidate);
    if (std::ranges::count(tried_, candidate) == 0 && has_time_()) attempt(candidate);
  }

  void vary_parallel(const std::function<void(Candidate&)>& change) {
    vary([&](Candidate& candidate) {
      candidate.topology = Topology::parallel;
      change(candidate);
    });
  }

  void vary_streams() {
    if (space_.given.max_streams == 1) return;
    vary_parallel([](Candidate& candidate) { candidate.measures_calls = true; });
    for (const int streams : {4, 2, 8}) {
      if (streams >= space_.given.max_streams) continue;
      vary_parallel([&](Candidate& candidate) { candidate.max_streams = streams; });
    }
    vary_parallel([](Candidate& candidate) {
      candidate.side_priority =
          candidate.side_priority == Priority::low ? Priority::normal : Priority::low;
    });
  }

  void vary_collectives() {
    const int64_t given = space_.given.bucket_bytes;
    for (const int64_t bytes : {std::max<int64_t>(given / 4, 1), given * 4}) {
      if (space_.may_change_buckets)
        vary([&](Candidate& candidate) { candidate.bucket_bytes = bytes; });
    }
    if (tried_[best_].topology == Topology::serial) return;
    vary([](Candidate& candidate) {
      candidate.comm_priority =
          candidate.comm_priority == Priority::high ? Priority::normal : Priority::high;
    });
  }

  const SearchSpace& space_;
  const std::function<double(const Candidate&)>& time_;
  const std::function<bool()>& has_time_;
  std::vector<Candidate> tried_;
  std::vector<TimedCandidate> trials_;
  size_t best_ = 0;
};

}  // namespace

SearchResult search(const SearchSpace& space, const std::function<double(const Candidate&)>& time,
                    const std::function<bool()>& has_time) {
  return Search(space, time, has_time).run();
}

}  // namespace stepgraph
