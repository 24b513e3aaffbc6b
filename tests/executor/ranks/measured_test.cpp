// The topology `measured`, on one rank and on two.
#include <fmt/format.h>

#include "stepgraph/tests/executor/ranks/learner.h"

namespace stepgraph {
namespace {

using namespace test;
using at::Tensor;

std::string candidates_of(const Executor& executor) {
  std::string text;
  for (const auto& [name, microseconds, chosen] : executor.plan().schedule.trials) {
    text += fmt::format("{}: {} {}\n", name, microseconds, chosen);
  }
  return text;
}

const StreamOptions measured{.topology = Topology::measured, .budget_s = 1e3};

DEVICE_SUITE(MeasuredTopology);

TEST_P(MeasuredTopology, LeavesStateAndDrawsAsTheyWere) {
  const Tensor table = at::arange(3.0, device());
  const Tensor place = at::zeros({1}, at::dtype(at::kLong).device(device()));
  const Tensor total = at::zeros({4}, device());
  const auto step = [&](const Tensor& x) {
    total.add_(at::rand_like(x) + table.index_select(0, place));
    place.add_(1);  // a fourth replay would reach past the table
    return x.add_(total).sum();
  };
  const CompileOptions options{.streams = measured};
  const Tensor x = at::ones({4}, device());
  at::manual_seed(3);
  const Tensor draw = at::rand_like(x);
  at::manual_seed(3);
  Executor executor = compile(step, {x}, options);
  EXPECT_EQ(number(place + total.sum()), 0);
  EXPECT_TRUE(is_close(executor.replay({x}).output(), (draw + 1).sum(), 1e-6));
  EXPECT_TRUE(total.equal(draw));

  EXPECT_THAT(executor.explain(),
              testing::AllOf(testing::HasSubstr("Candidates: "), testing::HasSubstr("(chosen)"),
                             testing::HasSubstr("serial")));
  const Executor hurried =
      compile(step, {x}, {.streams = {.topology = Topology::measured, .budget_s = 0}});
  EXPECT_THAT(candidates_of(hurried), testing::MatchesRegex("parallel: [^\n]* true\n"));
  EXPECT_THAT(
      [&] { compile(step, {x}, {.streams = {.topology = Topology::measured, .budget_s = -1}}); },
      throws<InputError>("budget_s"));
}

TEST_P(MeasuredTopology, TakesNoSecondStepWhereThatCouldFail) {
  const Tensor table = at::arange(2.0, device());
  const Tensor count = at::zeros({1}, device());
  const auto looks_up = [&] { return table.index_select(0, count.add_(1).to(at::kLong)); };
  const auto asserts = [&] { at::_assert_async(count.add_(1) < 2); };
  compile(asserts, {}, {.device = device(), .streams = measured});
  Executor executor = compile(looks_up, {}, {.device = device(), .streams = measured});
  EXPECT_EQ(number(executor.replay().output()), 1);
}

TEST(MeasuredTopologies, AgreeThroughGroupsThatOnlyOverlap) {
  on_group(3, c10::kCPU, [](Communicator& world) {
    const auto first = world.split(world.rank() < 2 ? 0 : -1);
    const auto second = world.split(world.rank() > 0 ? 0 : -1);
    const auto step = [&](const Tensor& x) {
      Tensor sum = x + 0;
      for (const auto& group : {first, second}) {
        if (group) group->all_reduce(sum).wait();
      }
      return sum;
    };
    Executor executor = compile(step, {at::ones({1})}, {.streams = measured});
    const std::vector<std::string> all = world.exchange(candidates_of(executor));
    EXPECT_THAT(all, testing::Each(all[0]));
    EXPECT_EQ(number(executor.replay().output()), world.rank() == 0 ? 2 : 3);
  });
}

TEST_P(MeasuredTopology, IsTheSameOnAllRanks) {
  on_group(2, device(), [](Communicator& group) {
    Learner learner(group);
    Learner plain(group);
    Executor executor = learner.compiled({.streams = measured});
    const std::vector<std::string> all = group.exchange(candidates_of(executor));
    EXPECT_EQ(all[0], all[1]);
    EXPECT_THAT(all[0], testing::HasSubstr("overlap"));
    const Tensor x = learner.batch();
    executor.replay({x});
    plain.step(x);
    executor.synchronize();
    EXPECT_TRUE(is_close(learner.all_weights(), plain.all_weights(), 1e-5));
    EXPECT_EQ(learner.state(0).step(), 1);
  });
}

}  // namespace
}  // namespace stepgraph
