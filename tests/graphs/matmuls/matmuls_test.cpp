#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/loops/kernel.h"
#include "stepgraph/tests/graphs/fusion/rewrites.h"
#include "stepgraph/tests/support/dice.h"

namespace stepgraph {
namespace {

using namespace test;
using testing::ElementsAre;

const Rewrite with_matmuls = pass_named("products");
const Rewrite chained = pass_named("chains", {.target = {.most_cluster = 1}});
const Rewrite folded = pass_named("fold-updates");
const Rewrite grouped = pass_named("group-products");

Program multiplied(const std::string& text) {
  return with_matmuls(pass_named("fuse")(lowered(text)));
}

std::vector<std::string> titles_of(const Program& program) {
  verify_program(program, "The pass");
  std::vector<std::string> titles(program.nodes.size());
  std::ranges::transform(program.nodes, titles.begin(), &Node::title);
  return titles;
}

const std::string layer = R"(
    input %0 512
    outside %1 512
    %2:bf16[16,16] = aten::mm(%0:bf16[16,16], %1:bf16[16,16]{1,16})
    %3:bf16[16,16] = aten::tanh(%2:bf16[16,16])
)";

TEST(FormMatmuls, TakeInTheLoopAfterThemAndLoadWeightsEarly) {
  expect_calls(with_matmuls, lowered(layer + "return %3:bf16[16,16]"), R"calls(
    stepgraph::loops_([%3!:bf16[256]], [%0:bf16[16,16], %1:bf16[16,16]{1,16}],
        "16x16 tile(16,16,1,1) early v0=factor.bf16 v1=factor.bf16 v2=matmul.f32(v0,v1)
        v3=cast.bf16(v2) v4=tanh.f32(v3) store.bf16(v4)"))calls");
}

TEST(FormMatmuls, LoadNothingEarlyThatTheStepHasWritten) {
  for (const std::string right : {"%0", "%1", "%2"}) {
    const Program program = multiplied(fmt::format(R"(
      input %0 512
      outside %1 512
      %2:bf16[16,16] = aten::flip(%1:bf16[16,16], [0])
      aten::tril_(%1!:bf16[16,16], 0)
      %3:bf16[16,16] = aten::mm(%2:bf16[16,16], {}:bf16[16,16])
      return %3:bf16[16,16])",
                                                   right));
    EXPECT_FALSE(loops::single_loop(program.nodes.back())->early) << right;
  }
}

TEST(FormMatmuls, LeaveLargeOnesAndThoseThatTimingFindsSlower) {
  expect_no_change(with_matmuls, lowered(R"(
    input %0 33554432
    %1:bf16[4096,4096] = aten::mm(%0:bf16[4096,4096], %0:bf16[4096,4096])
    return %1:bf16[4096,4096])"));
  const auto timed = [](double generated) {
    const Target target{.time = [=](const std::vector<Node>& calls, const std::vector<Buffer>&) {
      std::vector<double> times(calls.size());
      std::ranges::transform(calls, times.begin(), [&](const Node& call) {
        return to_text(call).find("matmul.f32") != std::string::npos ? generated : 2;
      });
      return times;
    }};
    return titles_of(
        pass_named("products", {.target = target})(lowered(layer + "return %3:bf16[16,16]")));
  };
  EXPECT_THAT(timed(3), ElementsAre("mm+tanh"));
  EXPECT_THAT(timed(5), ElementsAre("mm", "tanh"));
}

TEST(FormMatmuls, KeepALoopApartThatNeedsAnotherReaderOfTheResult) {
  EXPECT_THAT(titles_of(multiplied(R"(
    input %0 512
    %1:bf16[16,16] = aten::mm(%0:bf16[16,16], %0:bf16[16,16])
    %2:bf16[16,16] = aten::flip(%1:bf16[16,16], [0])
    %3:bf16[16,16] = aten::mul.Tensor(%1:bf16[16,16], %2:bf16[16,16])
    return %3:bf16[16,16])")),
              ElementsAre("mm", "aten::flip", "mul"));
}

std::string two_layers(const std::string& factors) {
  return layer + "%4:bf16[16,16] = aten::mm(" + factors + ")\nreturn %4:bf16[16,16]";
}

TEST(Chains, HoldTheRowsThatTheNextMatmulTakes) {
  expect_calls(chained, multiplied(two_layers("%3:bf16[16,16], %1:bf16[16,16]")), R"calls(
    stepgraph::loops_([%3!:bf16[256], %4!:bf16[256]],
        [%0:bf16[16,16], %1:bf16[16,16]{1,16}, %3:bf16[16,16], %1:bf16[16,16]],
        "16x16 tile(16,16,1,8) early v0=factor.bf16 v1=factor.bf16 v2=matmul.f32(v0,v1)
        v3=cast.bf16(v2) v4=tanh.f32(v3) hold.bf16(v4) store.bf16(v4);16x16 tile(16,16,1,8) follows
        early v0=factor.bf16 v1=factor.bf16 v2=matmul.f32(v0,v1) store.bf16(v2)"))calls");
}

TEST(Chains, EndWhereARowNeedsOtherRows) {
  expect_no_change(chained, multiplied(two_layers("%3:bf16[16,16]{1,16}, %1:bf16[16,16]")));
  expect_no_change(chained, multiplied(two_layers("%1:bf16[16,16], %3:bf16[16,16]")));
  expect_no_change(chained, multiplied(two_layers("%3:bf16[16,16], %3:bf16[16,16]")));
}

TEST(Chains, TakeALoopBeforeAMatmulAsItsPrologueOnAnyClusterThatTheGpuHas) {
  const Program apart = multiplied(R"(
    input %0 32768
    outside %1 131072
    %2:bf16[32,256] = aten::_to_copy(%0:f32[32,256])
    %3:bf16[32,256] = aten::mm(%2:bf16[32,256], %1:bf16[256,256])
    return %3:bf16[32,256])");
  for (const int most : {1, 8}) {
    const Program program = pass_named("chains", {.target = dice(0, most)})(apart);
    ASSERT_THAT(titles_of(program), ElementsAre("_to_copy+mm"));
    const Grid grid = generate(loops::loops_of(program.nodes[0])).grid;
    EXPECT_EQ(grid.cluster > 1, most > 1);
    EXPECT_EQ(grid.blocks % grid.cluster, 0);
  }
}

// A layer's gradients, and their update.
std::string backward(const std::string& skip, const std::string& factor,
                     const std::string& more = "") {
  return fmt::format(R"(
    input %0 4096
    outside %1 4096
    outside %2 128
    outside %3 16
    %4:f32[32,32] = aten::mm(%0:f32[32,32]{{1,32}}, %0:f32[32,32]) tf32_matmul
    %5:f32[32] = aten::sum.dim_IntList(%0:f32[32,32], [0], false, none)
    %6:f64[2,11] = stepgraph::advance_(%3!:i64[2], {})
    stepgraph::update_([%1!:f32[32,32], %2!:f32[32]], [%4:f32[32,32], %5:f32[32]], [], %6:f64[2,11], {}, none, [], [], "sgd")
    {})",
                     skip, factor, more);
}

TEST(FoldUpdates, LeaveNoGradientInMemory) {
  const Program program = folded(multiplied(backward("none", "none")));
  ASSERT_THAT(titles_of(program), ElementsAre("stepgraph::advance_", "mm+update_", "sum+update_"));
  EXPECT_THAT(calls_of(program), testing::Not(testing::ContainsRegex("%[45]")));
  EXPECT_THAT(titles_of(grouped(program)), ElementsAre("stepgraph::advance_", "mm+update_+sum"));
}

TEST(FoldUpdates, LeaveAnUpdateThatMayBeSkippedOrClippedOrWhoseGradientIsSeen) {
  expect_no_change(folded, multiplied(backward("%0:f32[]", "none")));
  expect_no_change(folded, multiplied(backward("none", "%3:f64[]")));
  expect_no_change(folded, multiplied(backward("none", "none", "return %5:f32[32]")));
}

TEST(GroupMatmuls, JoinThoseThatOneCallNeedsAndNoOthers) {
  EXPECT_THAT(titles_of(grouped(multiplied(backward("none", "%3:f64[]")))),
              ElementsAre("mm+sum", "stepgraph::advance_", "stepgraph::update_"));
  expect_no_change(grouped, multiplied(backward("none", "%3:f64[]", "return %5:f32[32]")));
}

}  // namespace
}  // namespace stepgraph
