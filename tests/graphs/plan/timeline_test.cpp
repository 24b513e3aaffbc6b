#include "stepgraph/graphs/plan/timeline.h"

#include "stepgraph/graphs/program/text.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

TEST(Timeline, MarksTheCriticalPathAndWhereOnlyCollectivesRun) {
  Plan plan{parse_program(R"(
    input %0 16
    %1:f32[4] = aten::exp(%0:f32[4])
    test::reduce_(%1!:f32[4]) collective
    %2:f32[4] = aten::sin(%0:f32[4])
    %3:f32[4] = aten::mul.Tensor(%1:f32[4], %2:f32[4]))")};
  plan.schedule = schedule_streams(plan.program, {.topology = Topology::overlap});
  const std::vector<int64_t> readings{500, 1000, 3000, 11000, 7000, 12000};
  const Timeline timeline = make_timeline(plan, readings, false);

  std::vector<std::tuple<double, double, bool>> calls;
  calls.reserve(timeline.calls.size());
  for (const Timeline::Call& call : timeline.calls)
    calls.emplace_back(call.time.start, call.time.end, call.critical);
  EXPECT_THAT(calls, ElementsAre(FieldsAre(0, 2, true), FieldsAre(2, 10, true),
                                 FieldsAre(2, 6, false), FieldsAre(10, 11, true)));
  EXPECT_THAT(timeline.exposed, ElementsAre(FieldsAre(6, 10)));
  EXPECT_EQ(timeline.total_us, 11);
  EXPECT_EQ(timeline.reading_us, 0.5);
}

}  // namespace
}  // namespace stepgraph
