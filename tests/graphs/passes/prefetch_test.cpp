#include <fmt/format.h>

#include "stepgraph/tests/graphs/fusion/rewrites.h"

namespace stepgraph {
namespace {

using testing::ElementsAre;

// Blocks whose weights are 4,096 bytes, each filled, gathered and used. With `scatters` its result
// is a gradient, which is reduced and taken.
Program gathered_blocks(int count, bool scatters) {
  std::string text = "outside %0 2048\noutside %1 2048\n";
  for (int i = 0; i < count; ++i) {
    text += fmt::format(R"(
      %{1}:f32[1024] = aten::repeat(%0:f32[512], [2]) in "fill{0}"
      stepgraph::all_gather_([%{1}!:f32[1024]], [%{1}:f32[512]]) collective in "gather{0}"
      %{2}:f32[1024] = aten::neg(%{1}:f32[1024]) in "use{0}")",
                        i, 2 * i + 2, 2 * i + 3);
    if (!scatters) continue;
    text += fmt::format(R"(
      stepgraph::reduce_shards_([%{1}!:f32[1024]], "sum", 0) collective in "scatter{0}"
      aten::add_.Tensor(%1!:f32[512], %{1}:f32[512], 1) in "take{0}")",
                        i, 2 * i + 3);
  }
  return parse_program(text);
}

std::vector<std::string> order_after_prefetch(Program program, std::optional<int64_t> room = {}) {
  std::vector<std::string> scopes;
  for (const Node& node : test::pass_named("prefetch", {.room = room})(std::move(program)).nodes)
    scopes.push_back(node.scope);
  return scopes;
}

TEST(Prefetch, GathersAheadWithoutGatheringEverything) {
  EXPECT_THAT(order_after_prefetch(gathered_blocks(4, false)),
              ElementsAre("fill0", "gather0", "fill1", "gather1", "use0", "fill2", "gather2",
                          "use1", "fill3", "gather3", "use2", "use3"));
}

TEST(Prefetch, StaysWithinTheRoom) {
  EXPECT_THAT(order_after_prefetch(gathered_blocks(2, false), 8192),
              ElementsAre("fill0", "gather0", "use0", "fill1", "gather1", "use1"));
}

TEST(Prefetch, TakesAReductionsResultLateAndKeepsTheOrderOfCollectives) {
  EXPECT_THAT(order_after_prefetch(gathered_blocks(2, true)),
              ElementsAre("fill0", "gather0", "use0", "scatter0", "fill1", "gather1", "use1",
                          "take0", "scatter1", "take1"));
}

TEST(Prefetch, LeavesAGatherBehindTheUpdateThatItReads) {
  const Program program = parse_program(R"(
    outside %0 2048
    outside %1 8
    aten::zero_(%0!:f32[512]) in "update"
    aten::zero_(%1!:f32[2]) in "other"
    %2:f32[1024] = aten::repeat(%0:f32[512], [2]) in "fill"
    stepgraph::all_gather_([%2!:f32[1024]], [%2:f32[512]]) collective in "gather")");
  EXPECT_THAT(order_after_prefetch(program), ElementsAre("update", "fill", "gather", "other"));
}

}  // namespace
}  // namespace stepgraph
