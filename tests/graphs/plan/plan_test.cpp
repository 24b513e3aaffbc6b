#include "stepgraph/graphs/plan/plan.h"

#include <algorithm>
#include <array>

#include "stepgraph/graphs/plan/progress.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/tests/support/property.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

using test::throws;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr int64_t mebibyte = 1 << 20;

Plan make_plan(Program program, const StreamOptions& options, const Survey& survey = {},
               const Segments& existing = {}, std::optional<int64_t> room = {}) {
  Plan plan{std::move(program)};
  plan.schedule = schedule_streams(plan.program, options);
  plan.schedule.room = room;
  plan.memory = place_memory(plan.program, plan.schedule, survey, existing);
  return plan;
}

std::vector<std::string> stream_names(const Plan& plan) {
  std::vector<std::string> names;
  names.reserve(plan.schedule.stream_of.size());
  for (const int stream : plan.schedule.stream_of)
    names.push_back(plan.schedule.streams[stream].name);
  return names;
}

Program two_branches() {
  return parse_program(R"(
    input %0 4194304
    %1:f32[4] = aten::neg(%0:f32[4]) in "short"
    %2:f32[1048576] = aten::exp(%0:f32[1048576]) in "long.0"
    %3:f32[1048576] = aten::exp(%2:f32[1048576]) in "long.1"
    stepgraph::all_reduce_([%1!:f32[4]], "sum", 0, false) collective in "bucket.0"
    %4:f32[1048576] = aten::cat([%1:f32[4], %3:f32[1048572]], 0) in "join"
    %5:f32[1048576] = aten::exp(%4:f32[1048576]) backward in "short"
    return %5:f32[1048576])");
}

StreamOptions custom(std::vector<Ordering> orderings) {
  return {.topology = Topology::custom,
          .streams = {{"urgent", Priority::high}},
          .placements = {{"long.1", "main"}, {"long", "urgent"}, {"short", "urgent"}},
          .orderings = std::move(orderings)};
}

TEST(Schedule, FollowsTheTopology) {
  EXPECT_THAT(stream_names(make_plan(two_branches(), {.topology = Topology::serial})),
              testing::Each("main"));
  EXPECT_THAT(stream_names(make_plan(two_branches(), {.topology = Topology::overlap})),
              ElementsAre("main", "main", "main", "comm", "main", "main"));
  EXPECT_THAT(stream_names(make_plan(two_branches(), custom({}))),
              ElementsAre("urgent", "urgent", "main", "comm", "main", "urgent"));
  const Plan parallel = make_plan(two_branches(), {.comm_priority = Priority::low});
  EXPECT_NE(stream_names(parallel)[0], stream_names(parallel)[1]);
  EXPECT_EQ(parallel.schedule.streams[parallel.schedule.stream_of[3]].priority, Priority::low);
}

TEST(Schedule, OverlapsCommunicatorsOnlyIfToldAndJoinsThemAtAGate) {
  const Program program = parse_program(R"(
    outside %0 8
    outside %1 8
    outside %2 8
    outside %3 16
    stepgraph::all_reduce_([%0!:f32[2]], "sum", 0) collective
    stepgraph::distributed_([%1!:f32[2]], [], "c10d::allreduce_", 0, [1]) collective
    stepgraph::all_reduce_([%2!:f32[2]], "sum", 0) collective
    stepgraph::gate_(%3!:i64[2], [0, 1]) collective
    stepgraph::all_reduce_([%2!:f32[1]], "sum", 7) collective)");
  EXPECT_THAT(stream_names(make_plan(program, {})), testing::Each("comm"));
  for (const Topology topology : {Topology::overlap, Topology::parallel}) {
    const Plan plan = make_plan(program, {.topology = topology, .overlaps_communicators = true});
    EXPECT_THAT(stream_names(plan), ElementsAre("comm", "comm2", "comm", "comm", "comm3"));
    EXPECT_EQ(plan.schedule.waits, (Edges{{}, {}, {}, {1}, {3}}));
  }
}

TEST(Schedule, MovesWorkBehindWhatItIsToldToFollow) {
  const Plan plan = make_plan(two_branches(), custom({{"long", "bucket.0"}, {"ghost", "long"}}));
  std::vector<std::string> scopes;
  scopes.reserve(plan.program.nodes.size());
  for (const Node& node : plan.program.nodes) scopes.push_back(node.scope);
  EXPECT_THAT(scopes, ElementsAre("short", "bucket.0", "long.0", "long.1", "join", "short"));
  EXPECT_THAT(plan.schedule.waits[2], ElementsAre(1));
  EXPECT_THAT(plan.schedule.notes, ElementsAre(HasSubstr("\"ghost\" does no work")));
}

TEST(Schedule, RefusesCyclesAndBucketsThatDoNotExist) {
  const Location where{"step.yaml", 9, "streams.after"};
  EXPECT_THAT([&] { make_plan(two_branches(), custom({{"bucket.0", "short.backward", where}})); },
              throws<InputError>("step.yaml:9", "cycle", "bucket.0", "short.backward"));
  EXPECT_THAT([&] { make_plan(two_branches(), custom({{"long", "bucket.3", where}})); },
              throws<InputError>("step.yaml:9", "the last is bucket.0"));
}

TEST(Plan, IsDescribedAndDrawn) {
  Program program = two_branches();
  program.nodes[0].scope = "a\"];evil";
  const Plan plan = make_plan(program, {});
  EXPECT_THAT(describe(plan),
              testing::AllOf(HasSubstr("Nodes: 6"), HasSubstr("Buckets: 1"),
                             HasSubstr("short.backward"), HasSubstr("temporaries")));
  EXPECT_THAT(to_dot(plan), testing::AllOf(HasSubstr("a\\\"];evil"), HasSubstr("n3 -> n4")));
}

View flat(int buffer, int64_t bytes) {
  return {.buffer = buffer, .dtype = DType::u8, .sizes = {bytes}, .strides = {1}};
}

int add_result(Program& program, const std::vector<int>& reads, int64_t bytes) {
  const auto buffer = static_cast<int>(program.buffers.size());
  program.buffers.push_back({.bytes = bytes});
  Node node{.op = "test::call", .results = {flat(buffer, bytes)}};
  for (const int read : reads) node.arguments.push_back({flat(read, program.buffers[read].bytes)});
  program.nodes.push_back(std::move(node));
  return buffer;
}

// As in backward: a chain of large values, each also read by a call that nothing waits for.
Program chain_with_side_readers(int64_t bytes) {
  Program program;
  int last = add_result(program, {}, bytes);
  for (int i = 0; i < 40; ++i) {
    program.outputs.push_back(flat(add_result(program, {last}, 4), 4));
    last = add_result(program, {last}, bytes);
  }
  return program;
}

TEST(Memory, SideStreamsDoNotKeepEverythingAlive) {
  const Plan plan = make_plan(chain_with_side_readers(16 * mebibyte), {});
  EXPECT_GT(plan.schedule.streams.size(), 1);
  EXPECT_GT(plan.memory.unshared_bytes, 640 * mebibyte);
  EXPECT_LT(plan.memory.bytes(), 100 * mebibyte);
}

TEST(Memory, ASmallerVariantFitsInWhatIsThere) {
  const Plan first = make_plan(chain_with_side_readers(16 * mebibyte), {});
  const Plan second =
      make_plan(chain_with_side_readers(8 * mebibyte), {}, {}, first.memory.segments);
  EXPECT_EQ(second.memory.segments, first.memory.segments);
}

struct Tenant {
  Place place;
  int64_t bytes = 0;
  std::vector<int> nodes;
};

std::vector<Tenant> tenants_of(const Plan& plan, const Survey& survey) {
  std::vector<Tenant> tenants;
  tenants.reserve(plan.program.buffers.size());
  for (size_t id = 0; id < plan.program.buffers.size(); ++id) {
    tenants.push_back({*plan.memory.buffers[id], plan.program.buffers[id].bytes});
  }
  for (int node = 0; node < std::ssize(survey); ++node) {
    for (const Access& access : accesses(plan.program.nodes[node])) {
      tenants[access.buffer].nodes.push_back(node);
    }
    tenants.push_back({plan.memory.allocations[node][0], survey[node][0].bytes, {node}});
  }
  return tenants;
}

TEST(Memory, IsSharedOnlyBetweenUsesThatTheScheduleOrders) {
  test::check_property(
      1, 150,
      [](const std::vector<std::array<uint8_t, 4>>& calls, uint8_t streams, bool join, bool reuse,
         bool is_tight) {
        Program program;
        Survey survey;
        for (const auto [first, second, size, scratch] : calls) {
          const auto count = static_cast<int>(program.buffers.size());
          std::vector<int> reads;
          if (count > 0 && first % 5 != 0)
            reads = {first % count, count - 1 - second % std::min(count, 4)};
          add_result(program, reads, (int64_t{size} + 1) << (size % 19));
          survey.push_back({{(int64_t{scratch} + 1) << (scratch % 19)}});
        }
        if (join && calls.size() > 4) program.joins = {{4, 1, 3}};
        const Segments existing =
            reuse ? Segments{{{mebibyte, 64 * mebibyte}, {mebibyte}}} : Segments();
        const int64_t least =
            make_plan(program, {.topology = Topology::serial}, survey, existing).memory.bytes();
        Plan plan = make_plan(program, {.max_streams = streams % 8 + 1}, survey, existing,
                              is_tight ? std::optional(least) : std::nullopt);
        RC_ASSERT(!is_tight || plan.memory.bytes() <= least);

        ProgressKeeper progress(plan.schedule);
        for (size_t node = 0; node < calls.size(); ++node) {
          progress.begin_node();
          progress.end_node();
        }
        const auto all_before = [&](const Tenant& a, const Tenant& b) {
          return std::ranges::all_of(a.nodes, [&](int earlier) {
            return std::ranges::all_of(b.nodes, [&](int later) {
              return earlier != later &&
                     progress.after(later)[plan.schedule.stream_of[earlier]] >= earlier;
            });
          });
        };
        const std::vector<Tenant> tenants = tenants_of(plan, survey);
        for (const Tenant& a : tenants) {
          RC_ASSERT(a.place.offset + a.bytes <=
                    plan.memory.segments[a.place.region].at(a.place.segment));
          for (const Tenant& b : tenants) {
            const bool overlap = &a < &b && a.place.region == b.place.region &&
                                 a.place.segment == b.place.segment &&
                                 a.place.offset < b.place.offset + b.bytes &&
                                 b.place.offset < a.place.offset + a.bytes;
            if (overlap) RC_ASSERT(all_before(a, b) || all_before(b, a));
          }
        }
      });
}

}  // namespace
}  // namespace stepgraph
