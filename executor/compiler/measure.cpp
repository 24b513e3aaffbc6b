#include "stepgraph/executor/compiler/measure.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/executor/common/ranks.h"
#include "stepgraph/executor/compiler/trial.h"
#include "stepgraph/graphs/plan/search.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/kernels/autotune_cache.h"
#include "stepgraph/support/checksum.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/stopwatch.h"

namespace stepgraph {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Candidate, topology, max_streams, side_priority, comm_priority,
                                   bucket_bytes, measures_calls)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TimedCandidate, name, microseconds, chosen)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SearchResult, candidate, trials)

namespace {

using nlohmann::json;

class Measurement {
 public:
  Measurement(StepContext& context, Variant& variant, const BuildSettings& given,
              const Build& build)
      : context_(context), variant_(variant), given_(given), build_(build) {
    const StreamOptions& streams = given.streams;
    space_.given = {Topology::parallel, streams.max_streams, streams.side_priority,
                    streams.comm_priority, given.bucket_bytes};
    for (const auto& [id, use] : variant.uses) {
      if (use.takes_part) communicators_.push_back(use.communicator);
    }
    // Another bucket would add in another order.
    const std::vector<Node>& nodes = variant.recorded.program.nodes;
    const auto is_deterministic = [](const Node& node) { return node.math.deterministic; };
    space_.has_collectives = !communicators_.empty();
    space_.may_change_buckets = !on_any_rank(std::ranges::none_of(nodes, own_calls::reduces_many) ||
                                             std::ranges::any_of(nodes, is_deterministic));
  }

  Measured run() && {
    const AutotuneCache cache(context_.device.is_cuda());
    const std::string key = cache_key();
    const std::optional<std::string> found = cache.find(key);
    json entry = found ? json::parse(*found) : json();
    // Ranks may have other caches, so they compare what they remember.
    const double checksum = crc32c(entry["result"].dump());
    const bool differs = largest_of_ranks(checksum, communicators_) != checksum;
    if (on_any_rank(!found || differs)) {
      const SearchResult result = time_candidates();
      entry = {{"result", result}, {"calls", calls_[result.candidate.bucket_bytes]}};
      cache.store(key, entry.dump());
    }
    auto [candidate, trials] = entry["result"].get<SearchResult>();
    entry["calls"].get_to(calls_[candidate.bucket_bytes]);
    return {settings_of(candidate), std::move(trials)};
  }

 private:
  bool on_any_rank(bool holds) const { return largest_of_ranks(holds ? 1 : 0, communicators_) > 0; }

  std::string cache_key() const {
    std::string key =
        fmt::format("topology for {}, {} s, without {}, {}\n", json(space_.given).dump(),
                    given_.streams.budget_s, fmt::join(context_.options.passes.disabled, " "),
                    context_.options.exclusive_weights);
    for (const auto& group : communicators_)
      key += fmt::format("rank {} of {}\n", group->rank(), group->size());
    return key + to_text(variant_.recorded.program);
  }

  BuildSettings settings_of(const Candidate& candidate) {
    BuildSettings settings = given_;
    settings.bucket_bytes = candidate.bucket_bytes;
    StreamOptions& streams = settings.streams;
    streams.topology = candidate.topology;
    streams.max_streams = candidate.max_streams;
    streams.side_priority = candidate.side_priority;
    streams.comm_priority = candidate.comm_priority;
    if (candidate.measures_calls) streams.call_microseconds = calls_[candidate.bucket_bytes];
    return settings;
  }

  SearchResult time_candidates() {
    const TrialRuns runs(context_, variant_, communicators_, build_);
    const Stopwatch watch;
    const auto time = [&](const Candidate& candidate) {
      if (candidate.measures_calls && !calls_.contains(candidate.bucket_bytes)) {
        BuildSettings serial = given_;
        serial.streams.topology = Topology::serial;
        serial.bucket_bytes = candidate.bucket_bytes;
        calls_[candidate.bucket_bytes] = runs.time_calls(serial);
      }
      return runs.time_replay(settings_of(candidate));
    };
    return search(space_, time,
                  [&] { return !on_any_rank(watch.seconds() >= given_.streams.budget_s); });
  }

  StepContext& context_;
  Variant& variant_;
  const BuildSettings& given_;
  const Build& build_;
  Communicators communicators_;
  SearchSpace space_;
  std::map<int64_t, std::vector<double>> calls_;  // each node's time, by the size of buckets
};

}  // namespace

Measured measure_topology(StepContext& context, Variant& variant, const BuildSettings& given,
                          const Build& build) {
  if (const double seconds = given.streams.budget_s; std::isnan(seconds) || seconds < 0) {
    throw InputError(fmt::format("budget_s is {}. Choose 0 or more seconds.", seconds));
  }
  return Measurement(context, variant, given, build).run();
}

}  // namespace stepgraph
