// Timing, streams, run-ahead and memory.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "stepgraph/executor/compile.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/support/spin.h"
#include "stepgraph/tests/support/tensors.h"

namespace stepgraph {
namespace {

using at::Tensor;
using test::is_close;
using test::spin;
using test::throws;

Tensor token() {
  return at::zeros({}, at::kCUDA);
}

DEVICE_SUITE(Replays);

TEST_P(Replays, KeepTheTimingSettingThatTheyWereLaunchedWith) {
  Executor executor = compile([](const Tensor& x) { return x.exp(); }, {at::ones({64}, device())},
                              {.run_ahead = 1});
  const Replay before = executor.replay();
  executor.enable_timing();
  const Replay timed = executor.replay();
  executor.disable_timing();
  const Replay after = executor.replay();
  after.synchronize();
  EXPECT_TRUE(timed.done());
  EXPECT_GT(timed.duration().count(), 0);
  EXPECT_THAT([&] { before.duration(); }, throws<Error>("timing was off"));
  EXPECT_THAT([&] { after.duration(); }, throws<Error>("timing was off"));
  EXPECT_EQ(executor.captures(), 1);
}

TEST(GpuReplays, QueuedOnesEachHaveTheDurationOfTheirLongestBranch) {
  REQUIRE_GPU();
  const auto step = [](const Tensor& x) {
    return std::pair(spin("a", x, 2000), spin("b", x, 5000));
  };
  for (const auto& [topology, expected] :
       {std::pair(Topology::parallel, 5000), {Topology::serial, 7000}}) {
    Executor executor =
        compile(step, {token()}, {.streams = {.topology = topology}, .timing = true});
    std::vector<Replay> replays;
    replays.reserve(20);
    for (int i = 0; i < 20; ++i) replays.push_back(executor.replay());
    EXPECT_FALSE(replays[10].done());
    EXPECT_THAT([&] { replays.back().duration(); }, throws<Error>("synchronize"));
    replays.back().synchronize();
    for (const Replay& replay : replays) EXPECT_NEAR(replay.duration().count(), expected, 300);
  }
}

TEST(GpuReplays, AHighPriorityBranchOvertakesOneThatFillsTheDevice) {
  REQUIRE_GPU();
  // The short branch becomes ready only once the long one has all of its blocks queued.
  const auto step = [](const Tensor& x) {
    const Tensor start = spin("start", x, 1);
    const Tensor long_end = spin("long", start, 20, 200'000);
    const Tensor short_end = spin("short", spin("short", start, 100), 20, 200);
    return (short_end - start).to(at::kDouble) / (long_end - start);
  };
  const auto share_of_long_branch = [&](Priority priority) {
    const StreamOptions streams{.topology = Topology::custom,
                                .streams = {{"bulk", Priority::normal}, {"other", priority}},
                                .placements = {{"long", "bulk"}, {"short", "other"}}};
    Executor executor = compile(step, {token()}, {.streams = streams, .check = false});
    executor.replay();
    return test::number(executor.replay().output());
  };
  EXPECT_LT(share_of_long_branch(Priority::high), 0.2);
  EXPECT_GT(share_of_long_branch(Priority::low), 0.8);
}

TEST(GpuReplays, TheHostRunsAheadUpToTheBound) {
  REQUIRE_GPU();
  Executor executor =
      compile([](const Tensor& x) { return spin("slow", x, 20'000); }, {token()}, {.run_ahead = 4});
  const Replay first = executor.replay();
  for (int i = 0; i < 3; ++i) executor.replay();
  EXPECT_FALSE(first.done());
  const Replay fifth = executor.replay();
  EXPECT_TRUE(first.done());
  EXPECT_FALSE(fifth.done());
}

TEST(GpuReplays, AreOrderedAcrossStreams) {
  REQUIRE_GPU();
  const Tensor total = token();
  Executor executor =
      compile([&](const Tensor& x) { return total.copy_(total * 2 + spin("slow", x, 3000).gt(0)); },
              {token()});
  const c10::cuda::CUDAStream other = c10::cuda::getStreamFromPool();
  executor.replay();
  const Replay second = [&] {
    const c10::cuda::CUDAStreamGuard guard(other);
    return executor.replay();
  }();
  second.wait(c10::cuda::getCurrentCUDAStream());
  EXPECT_EQ(test::number(total), 3);
}

int64_t reserved_bytes() {
  c10::cuda::CUDACachingAllocator::emptyCache();
  return c10::cuda::CUDACachingAllocator::getDeviceStats(0).reserved_bytes[0].current;
}

TEST(GpuReplays, ExecutorsOwnTheirMemoryAndGiveItBack) {
  REQUIRE_GPU();
  const Tensor x = at::randn({512, 4096}, at::kCUDA);
  const auto step = [](const Tensor& a) { return at::mm(a, a.t()) + at::mm(a.sin(), a.t()); };
  const Tensor expected = step(x);
  Executor survivor = compile(step, {x});
  int64_t second_round = 0;
  for (int round = 0; round < 12; ++round) {
    compile(step, {x}).replay();
    if (round == 1) second_round = reserved_bytes();
  }
  EXPECT_LE(reserved_bytes(), second_round + (2 << 20));
  EXPECT_TRUE(is_close(survivor.replay().output(), expected));
}

TEST(GpuReplays, RunningOutOfMemorySaysWhatThePlanNeeds) {
  REQUIRE_GPU();
  const auto step = [](const Tensor& x) {
    std::vector<Tensor> alive{x.expand({int64_t{1} << 28}) + 1};
    for (int i = 1; i < 300; ++i) alive.push_back(alive.back().flip(0));
    for (const Tensor& each : alive) x.add_(each.dot(alive.back()));
  };
  EXPECT_THAT(
      ([&] {
        compile(step, {token()},
                {.streams = {.topology = Topology::serial}, .measure_when_out_of_memory = true});
      }),
      throws<OutOfMemoryError>("The plan needs 300.0 GiB"));
  EXPECT_EQ(
      test::number(compile([](const Tensor& x) { return x + 1; }, {token()}).replay().output()), 1);
}

}  // namespace
}  // namespace stepgraph
