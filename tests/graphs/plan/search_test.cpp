#include "stepgraph/graphs/plan/search.h"

#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

const Candidate given{.max_streams = 16, .bucket_bytes = 4 << 20};

bool always() {
  return true;
}

TEST(Search, FindsEachSettingThatGains) {
  const auto time = [](const Candidate& tried) {
    return 100.0 + (tried.topology == Topology::parallel ? 0 : 50) -
           (tried.measures_calls ? 5 : 0) - (tried.max_streams == 2 ? 5 : 0) -
           (tried.bucket_bytes == 1 << 20 ? 5 : 0) -
           (tried.side_priority == Priority::normal ? 5 : 0) -
           (tried.comm_priority == Priority::normal ? 5 : 0);
  };
  const auto [candidate, trials] = search({given, true, true}, time, always);
  EXPECT_EQ(time(candidate), 75);
  ASSERT_EQ(std::ranges::count(trials, true, &TimedCandidate::chosen), 1);
  EXPECT_EQ(std::ranges::find(trials, true, &TimedCandidate::chosen)->name,
            "parallel, by measured times, 2 streams, side streams at normal priority, collectives "
            "at normal priority, buckets of 1.0 MiB");
  EXPECT_EQ(search({given, true, false}, time, always).candidate.bucket_bytes, given.bucket_bytes);
}

TEST(Search, TimesTheFixedTopologiesEvenWithoutTime) {
  const auto time = [](const Candidate& tried) {
    return tried.topology == Topology::overlap ? 1 : 2;
  };
  const auto [candidate, trials] = search({given, true, true}, time, [] { return false; });
  EXPECT_EQ(candidate.topology, Topology::overlap);
  EXPECT_EQ(trials.size(), 3);
}

TEST(Search, KeepsTheFixedOneWhereAGainDoesNotRepeat) {
  int lucky_runs = 1;
  const auto time = [&](const Candidate& tried) {
    return tried.max_streams == 4 && lucky_runs-- > 0 ? 50 : 100;
  };
  EXPECT_EQ(search({given}, time, always).candidate, given);
}

}  // namespace
}  // namespace stepgraph
