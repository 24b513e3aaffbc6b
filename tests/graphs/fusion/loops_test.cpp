// The passes that make and merge loops.
#include "stepgraph/tests/graphs/fusion/rewrites.h"

namespace stepgraph {
namespace {

using namespace test;

const Rewrite fuse = pass_named("fuse");
const Rewrite recompute = pass_named("recompute");

TEST(Loops, RoundAsAtenDoesAndLeaveOtherCalls) {
  expect_calls(lower_for_gpu, parse_program(R"(
    input %0 96
    %1:f32[4,6] = aten::mul.Tensor(%0:f32[4,6], %0:bf16[6])
    %2:bf16[4] = aten::mean.dim(%1:f32[4,6], [1], false, 15)
    %3:f32[4,6] = aten::cumsum(%1:f32[4,6], 0, none)
    %4:f32[0] = aten::neg(%0:f32[0]))"),
               R"calls(
    stepgraph::loops_([%1!:f32[24]], [%0:f32[24], %0:bf16[4,6]{0,1}], "24 v0=load.f32
        v1=load.bf16 v2=mul.f32(v0,v1) store.f32(v2)")
    stepgraph::loops_([%2!:bf16[4,6]{1,0}], [%1:f32[24]], "4x6 v0=load.f32 v1=cast.bf16(v0)
        v2=row_sum.f32(v1) v3=constant.f32(0.16666666666666666) v4=mul.f32(v2,v3)
        store.bf16(v4)")
    %3:f32[4,6] = aten::cumsum(%1:f32[4,6], 0, none)
    %4:f32[0] = aten::neg(%0:f32[0]))calls");
}

TEST(Loops, AddAnEmbeddingsGradientInAnyOrderUnlessThatHasToRepeat) {
  const std::string text = R"(
    input %0 96
    %1:f32[9,4] = aten::embedding_dense_backward(%0:f32[3,4], %0:i64[3], 9, -1, false))";
  expect_calls(lower_for_gpu, parse_program(text), R"calls(
    stepgraph::loops_([%1!:f32[36]], [], "36 v0=constant.f32(0) store.f32(v0)")
    stepgraph::loops_([%1!:f32[9,4]], [%0:i64[3,4]{1,0}, %0:f32[12]], "3x4 v0=load.i64
        v1=constant.i64(-1) v2=ne.bool(v0,v1) v3=load.f32 scatter_add.f32(v0,v3,v2)"))calls");
  expect_no_change(lower_for_gpu, parse_program(text + " deterministic"));
}

TEST(ElideCopies, LetsPartsBeWrittenWhereTheyAreJoined) {
  expect_calls(pass_named("elide-copies"), lowered(R"(
    input %0 256
    %1:f32[4,4] = aten::mm(%0:f32[4,4], %0:f32[4,4])
    %2:f32[4,4] = aten::exp(%0:f32[4,4])
    %3:f32[4,8] = aten::cat([%1:f32[4,4], %2:f32[4,4]], 1)
    %4:f32[4,8] = aten::cumsum(%3:f32[4,8], 0, none))"),
               R"calls(
    stepgraph::matmul_(%3!:f32[4,4]{8,1}, %0:f32[4,4], %0:f32[4,4], none, false)
    stepgraph::loops_([%3!:f32[4,4]{8,1}+4], [%0:f32[16]], "16 v0=load.f32 v1=exp.f32(v0)
        store.f32(v1)")
    %4:f32[4,8] = aten::cumsum(%3:f32[4,8], 0, none))calls");
}

TEST(ElideCopies, KeepsACopyWhereEitherSideChangesLater) {
  for (const char* changed : {"%1", "%2"}) {
    expect_no_change(pass_named("elide-copies"), lowered(fmt::format(R"(
      outside %0 16
      %1:f32[4] = aten::exp(%0:f32[4])
      %2:f32[4] = aten::clone(%1:f32[4], none)
      aten::neg_({}!:f32[4])
      aten::addcmul_(%0!:f32[4], %1:f32[4], %2:f32[4], 1))",
                                                                     changed)));
  }
}

TEST(Recompute, ReachesThroughCastsConstantsAndTransposes) {
  expect_calls(recompute, lowered(R"(
    input %0 48
    %1:f32[4,6] = aten::_to_copy(%0:bf16[4,6])
    %2:f32[] = aten::ones([])
    %3:f32[6,4] = aten::add.Tensor(%1:f32[6,4]{1,6}, %2:f32[], 1)
    return %3:f32[6,4])"),
               R"calls(
    stepgraph::loops_([%3!:f32[24]], [%0:bf16[6,4]{1,6}], "24 v0=load.bf16 v1=constant.f32(1)
        v2=add.f32(v0,v1) store.f32(v2)"))calls");
}

TEST(Recompute, KeepsAValueWhoseSourceChangesOrIsLarger) {
  expect_no_change(recompute, lowered(R"(
    outside %0 4000000
    %1:f32[4] = aten::exp(%0:f32[4])
    aten::neg_(%0!:f32[4])
    %2:f32[4] = aten::neg(%1:f32[4])
    %3:bf16[1000000] = aten::_to_copy(%0:f32[1000000])
    %4:bf16[1000000] = aten::neg(%3:bf16[1000000])
    return %2:f32[4], %4:bf16[1000000])"));
}

TEST(Fuse, MergesAChainWithItsRowSumsAndKeepsEachRounding) {
  expect_calls(fuse, lowered(R"(
    input %0 48
    %1:bf16[4,6] = aten::exp(%0:bf16[4,6])
    %2:bf16[4,1] = aten::sum.dim_IntList(%1:bf16[4,6], [1], true, none)
    %3:bf16[4,1] = aten::sqrt(%2:bf16[4,1])
    %4:bf16[4,6] = aten::div.Tensor(%1:bf16[4,6], %3:bf16[4,1])
    return %4:bf16[4,6])"),
               R"calls(
    stepgraph::loops_([%4!:bf16[24]], [%0:bf16[24]], "4x6 v0=load.bf16 v1=exp.f32(v0)
        v2=cast.bf16(v1) v3=row_sum.f32(v2) v4=cast.bf16(v3) v5=sqrt.f32(v4) v6=cast.bf16(v5)
        v7=div.f32(v2,v6) store.bf16(v7)"))calls");
}

TEST(Fuse, FoldsAColumnSumIntoItsProducerPastAnotherReader) {
  expect_calls(fuse, lowered(R"(
    input %0 16384
    %1:f32[512,8] = aten::exp(%0:f32[512,8])
    %2:f32[512,8] = aten::cumsum(%1:f32[512,8], 0, none)
    %3:f32[8] = aten::sum.dim_IntList(%1:f32[512,8], [0], false, none)
    return %2:f32[512,8], %3:f32[8])"),
               R"calls(
    stepgraph::loops_([%1!:f32[4096], %4!:f32[64,8]], [%0:f32[4096]], "512x8 v0=load.f32
        v1=exp.f32(v0) store.f32(v1) column_sum.f32(v1)")
    %2:f32[512,8] = aten::cumsum(%1:f32[512,8], 0, none)
    stepgraph::loops_([%3!:f32[8,64]{1,0}], [%4:f32[8,64]{1,8}], "8x64 v0=load.f32
        v1=row_sum.f32(v0) store.f32(v1)"))calls");
}

TEST(Fuse, StopsAtAPathThroughAnotherCallAtAnotherOrderAndAtAFence) {
  const std::string start = "input %0 64\n%1:f32[4,4] = aten::exp(%0:f32[4,4])\n";
  const std::string between = "%2:f32[4,4] = aten::cumsum(%{}:f32[4,4], 0, none){}\n";
  const auto end = [](const char* second) {
    return fmt::format("%3:f32[4,4] = aten::mul.Tensor(%1:f32[4,4], {})\nreturn %3:f32[4,4]",
                       second);
  };
  expect_no_change(fuse,
                   lowered(start + fmt::format(fmt::runtime(between), 1, "") + end("%2:f32[4,4]")));
  expect_no_change(fuse, lowered(start + end("%1:f32[4,4]{1,4}")));
  expect_no_change(
      fuse, lowered(start + fmt::format(fmt::runtime(between), 0, " fence") + end("%1:f32[4,4]")));
}

TEST(Fuse, KeepsScopesApartOnRequestAndNamesWhatItMerged) {
  const Program program = lowered(R"(
    input %0 16
    %1:f32[4] = aten::exp(%0:f32[4]) in "a"
    %2:f32[4] = aten::add.Tensor(%1:f32[4], %0:f32[4], 1) in "b"
    return %2:f32[4])");
  expect_no_change(pass_named("fuse", {.keep_scopes = true}), program);
  const Node merged = parse_program(to_text(fuse(program))).nodes.at(0);
  EXPECT_EQ(merged.title(), "exp+add");
  EXPECT_EQ(merged.label(), "aten::exp with aten::add.Tensor in \"b\"");
}

TEST(InPlace, OverwritesAnInputThatNothingElseReads) {
  const std::string text = R"(
    input %0 4000000
    %1:f32[1000000] = aten::cumsum(%0:f32[1000000], 0, none)
    {}
    %2:f32[1000000] = aten::exp(%1:f32[1000000])
    %3:f32[] = aten::max(%2:f32[1000000]))";
  expect_calls(pass_named("in-place"), lowered(fmt::format(fmt::runtime(text), "")), R"calls(
    %1:f32[1000000] = aten::cumsum(%0:f32[1000000], 0, none)
    stepgraph::loops_([%1!:f32[1000000]], [%1:f32[1000000]], "1000000 v0=load.f32
        v1=exp.f32(v0) store.f32(v1)")
    %3:f32[] = aten::max(%1:f32[1000000]))calls");
  expect_no_change(pass_named("in-place"),
                   lowered(fmt::format(fmt::runtime(text), "%4:f32[] = aten::min(%1:f32[9])")));
}

TEST(Batch, JoinsLoopsOfOneKindThatWaitForTheSame) {
  expect_calls(pass_named("batch"), lowered(R"(
    outside %0 16
    outside %1 24
    %2:bf16[4] = aten::_to_copy(%0:f32[4])
    %3:f32[6] = aten::cumsum(%1:f32[6], 0, none)
    %4:bf16[6] = aten::_to_copy(%1:f32[6])
    %5:bf16[6] = aten::_to_copy(%3:f32[6])
    return %2:bf16[4], %4:bf16[6], %5:bf16[6])"),
               R"calls(
    stepgraph::loops_([%2!:bf16[4], %4!:bf16[6]], [%0:f32[4], %1:f32[6]], "4 v0=load.f32
        store.bf16(v0);6 v0=load.f32 store.bf16(v0)")
    %3:f32[6] = aten::cumsum(%1:f32[6], 0, none)
    stepgraph::loops_([%5!:bf16[6]], [%3:f32[6]], "6 v0=load.f32 store.bf16(v0)"))calls");
}

}  // namespace
}  // namespace stepgraph
