// The passes that change the optimizer's calls.
#include "stepgraph/tests/graphs/fusion/rewrites.h"

namespace stepgraph {
namespace {

using namespace test;

const Rewrite keep_weight_casts = pass_named("weight-casts", {.exclusive_weights = true});

const std::string mixed_step = R"(
    outside %0 16
    outside %1 88
    %2:bf16[4] = aten::_to_copy(%0:f32[4])
    %3:bf16[4] = aten::cumsum(%2:bf16[4], 0, none)
    %4:f32[4] = aten::_to_copy(%3:bf16[4])
    %5:f32[], %6:f64[] = stepgraph::clip_factor([%4:f32[4]], %1:f64[])
    stepgraph::update_([%0!:f32[4]], [%4:f32[4]], [], %1:f64[1,11], %6:f64[], none, [], [], "sgd")
)";

TEST(GradientCasts, GoWhereOnlyTheClippingAndTheUpdateSeeThem) {
  expect_calls(pass_named("gradient-casts"), lowered(mixed_step), R"calls(
    stepgraph::loops_([%2!:bf16[4]], [%0:f32[4]], "4 v0=load.f32 store.bf16(v0)")
    %3:bf16[4] = aten::cumsum(%2:bf16[4], 0, none)
    %5:f32[], %6:f64[] = stepgraph::clip_factor([%3:bf16[4]], %1:f64[])
    stepgraph::update_([%0!:f32[4]], [%3:bf16[4]], [], %1:f64[1,11], %6:f64[], none, [], [], "sgd"))calls");
  expect_no_change(pass_named("gradient-casts"), lowered(mixed_step + "return %4:f32[4]"));
}

TEST(WeightCasts, MoveIntoTheUpdateUnlessAnotherCallChangesTheWeightOrNeedsTheOldOne) {
  expect_calls(keep_weight_casts, lowered(mixed_step), R"calls(
    %3:bf16[4] = aten::cumsum(%2:bf16[4], 0, none)
    stepgraph::loops_([%4!:f32[4]], [%3:bf16[4]], "4 v0=load.bf16 store.f32(v0)")
    %5:f32[], %6:f64[] = stepgraph::clip_factor([%4:f32[4]], %1:f64[])
    stepgraph::update_([%0!:f32[4]], [%4:f32[4]], [], %1:f64[1,11], %6:f64[], none, [],
        [%2!:bf16[4]], "sgd"))calls");
  EXPECT_EQ(keep_weight_casts(lowered(mixed_step)).buffers[2].role, Buffer::Role::outside);
  expect_no_change(keep_weight_casts, lowered(mixed_step + "aten::relu_(%0!:f32[4])"));
  expect_no_change(keep_weight_casts, lowered(mixed_step + "%7:bf16[] = aten::max(%2:bf16[4])"));
}

// The second weight's gradient is ready first, and the first one's needs the second weight.
Program two_layers(const std::string& factor, const std::string& more = "") {
  return parse_program(fmt::format(R"(
    outside %0 4000000
    outside %1 4000000
    outside %2 16
    %3:f32[1000000] = aten::flip(%0:f32[1000000], [0])
    %4:f32[1000000] = aten::flip(%1:f32[1000000], [0])
    %5:f32[1000000] = aten::flip(%4:f32[1000000], [0]) {}
    %6:f64[2,11] = stepgraph::advance_(%2!:i64[2])
    stepgraph::update_([%0!:f32[1000000], %1!:f32[1000000]], [%5:f32[1000000], %3:f32[1000000]], [], %6:f64[2,11], {}, none, [], [], "sgd"))",
                                   more, factor));
}

TEST(EarlyUpdates, FollowTheLastUseOfEachWeight) {
  expect_calls(pass_named("early-updates"), two_layers("none"), R"calls(
    %3:f32[1000000] = aten::flip(%0:f32[1000000], [0])
    %4:f32[1000000] = aten::flip(%1:f32[1000000], [0])
    %6:f64[2,11] = stepgraph::advance_(%2!:i64[2])
    stepgraph::update_([%1!:f32[1000000]], [%3:f32[1000000]], [], %6:f64[2,11], none, none,
        [1], [], "sgd")
    %5:f32[1000000] = aten::flip(%4:f32[1000000], [0])
    stepgraph::update_([%0!:f32[1000000]], [%5:f32[1000000]], [], %6:f64[2,11], none, none,
        [0], [], "sgd"))calls");
}

TEST(EarlyUpdates, WaitForClippingCollectivesAndAssertions) {
  expect_no_change(pass_named("early-updates"), two_layers("%2:f64[]"));
  expect_no_change(pass_named("early-updates"), two_layers("none", "collective"));
  expect_no_change(pass_named("early-updates"), two_layers("none", "effect"));
}

std::string counted_step(const std::string& between) {
  return fmt::format(R"(
    outside %0 16
    outside %1 4
    %2:f32[4] = aten::flip(%0:f32[4], [0])
    {}
    %3:i64[1] = aten::_to_copy(%1:f32[1])
    %4:f64[1,11] = stepgraph::advance_(%3!:i64[1], none)
    stepgraph::update_([%0!:f32[4]], [%2:f32[4]], [], %4:f64[1,11], none, none, [], [], "sgd"))",
                     between);
}

TEST(EarlyCounts, AreGatheredFirstUnlessTheStepChangesThem) {
  const Program moved = pass_named("early-counts")(lowered(counted_step("")));
  EXPECT_EQ(moved.nodes[0].op, "stepgraph::loops_");
  EXPECT_EQ(moved.nodes[1].op, "aten::flip");
  expect_no_change(pass_named("early-counts"), lowered(counted_step("aten::relu_(%1!:f32[1])")));
}

// A table of 16 MB, some of whose rows get a gradient.
Program table_step(int lookups, const std::string& factor, const std::string& more = "") {
  return lowered(fmt::format(R"(
    input %0 {0}
    outside %1 16000000
    outside %2 8
    %3:f32[{1},40] = aten::embedding(%1:f32[100000,40], %0:i64[{1}], -1, false, false)
    %4:f32[{1},40] = aten::flip(%3:f32[{1},40], [0])
    %5:f32[100000,40] = aten::embedding_dense_backward(%4:f32[{1},40], %0:i64[{1}], 100000, -1, false)
    %6:f64[1,11] = stepgraph::advance_(%2!:i64[1], none)
    stepgraph::update_([%1!:f32[100000,40]], [%5:f32[100000,40]], [], %6:f64[1,11], {2}, none, [], [], "sgd")
    {3})",
                             8 * lookups, lookups, factor, more));
}

TEST(TableUpdates, TakeTheRowsWithoutAGradientBeforeBackward) {
  expect_calls(pass_named("table-updates"), table_step(25'000, "none"), R"calls(
    stepgraph::loops_([%3!:f32[1000000]], [%0:i64[25000,40]{1,0}, %1:f32[100000,40]],
        "25000x40 v0=load.i64 v1=gather.f32(v0) store.f32(v1)")
    %6:f64[1,11] = stepgraph::advance_(%2!:i64[1], none)
    stepgraph::loops_([%7!:f32[100000]], [], "100000 v0=constant.f32(0) store.f32(v0)")
    stepgraph::loops_([%7!:f32[100000,1]], [%0:i64[25000]],
        "25000x1 v0=constant.bool(1) v1=constant.f32(1) v2=load.i64 scatter_add.f32(v2,v1,v0)")
    stepgraph::zero_rows_([%5!:f32[100000,40]], [%7:f32[100000,1]], 0.25)
    stepgraph::update_rows_([%1!:f32[100000,40]], [], [], %6:f64[1,11], [0],
        [%7:f32[100000,1]], "sgd", 0.75)
    %4:f32[25000,40] = aten::flip(%3:f32[25000,40], [0])
    stepgraph::loops_([%5!:f32[100000,40]], [%0:i64[25000,40]{1,0}, %4:f32[1000000]],
        "25000x40 v0=load.i64 v1=constant.i64(-1) v2=ne.bool(v0,v1) v3=load.f32
        scatter_add.f32(v0,v3,v2)")
    stepgraph::update_rows_([%1!:f32[100000,40]], [%5:f32[100000,40]], [], %6:f64[1,11], [0],
        [%7:f32[100000,1]], "sgd", 0.25))calls");
}

TEST(TableUpdates, StayWholeWhereMostRowsAreLookedUpOrTheGradientIsSeen) {
  expect_no_change(pass_named("table-updates"), table_step(60'000, "none"));
  expect_no_change(pass_named("table-updates"), table_step(100, "%2:f64[]"));
  expect_no_change(pass_named("table-updates"),
                   table_step(100, "none", "return %5:f32[100000,40]"));
}

}  // namespace
}  // namespace stepgraph
