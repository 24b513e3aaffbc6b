#include "stepgraph/graphs/program/text.h"

#include "stepgraph/graphs/program/verifier.h"
#include "stepgraph/support/error.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

using test::throws;

TEST(ProgramText, ReadsBackEveryConstruct) {
  const std::string text = R"(input %0 64
outside %1 128
temporary %4 512
draws [0,12]
join %2 %3
%2:f32[4,4] = aten::mm(%0:f32[4,4], %1:f32[4,4]{1,4}+16) tf32_matmul in "a \"b\"\n"
%3:bf16[], _ = test::all([1, -2], 0.5, 1e-08, 3.0, -inf, "x", none, undefined, device, true) backward
aten::mul_.Tensor(%2!:f32[4,4], number(f64, 0.1))
aten::add_.Tensor(%2!:f32[4,4], scalar(i64, 7))
%4:f32[2] = aten::rand.generator([2], generator(1)) draw(1, 8)
stepgraph::all_reduce_([%2!:f32[16], %3!:bf16[]], "sum", 0, true) collective
return %2:f32[16], %3:bf16[]
)";
  const Program program = parse_program(text);
  EXPECT_EQ(to_text(program), text);
  EXPECT_EQ(program.nodes[0].scope, "a \"b\"\n");
  EXPECT_EQ(program.buffers[2].bytes, 64);
  verify_program(program, "The test");
}

TEST(ProgramText, NamesTheLineOfAMistake) {
  EXPECT_THAT([] { parse_program("input %0 4\n%1:f33[1] = aten::neg(%0:f32[1])"); },
              throws<InputError>("program:2", "element type"));
  EXPECT_THAT([] { parse_program("aten::neg(%0:f32[1]"); }, throws<InputError>("program:1"));
}

TEST(Verifier, BlamesTheMakerOfABrokenProgram) {
  const auto verifying = [](const char* text) {
    return [text] { verify_program(parse_program(text), "The pass \"guilty\""); };
  };
  EXPECT_THAT(verifying("%1:f32[1] = aten::neg(%0:f32[1])"),
              throws<CompileError>("guilty", "%0 is read before", "aten::neg"));
  EXPECT_THAT(verifying("input %0 4\n%1:f32[2] = aten::neg(%0:f32[2])"),
              throws<CompileError>("past its end"));
  EXPECT_THAT(verifying("%0:f32[1] = aten::ones()\n%0:f32[1] = aten::ones()"),
              throws<CompileError>("written before"));
  EXPECT_THAT(verifying("input %0 4\njoin %0"), throws<CompileError>("no temporary"));
  EXPECT_THAT(verifying("%0:f32[1] = aten::rand() draw(0, 0)"), throws<CompileError>("draws"));
}

TEST(Dependencies, FollowReadsWritesAndEffects) {
  const Program program = parse_program(R"(
    outside %0 8
    outside %3 4
    %1:f32[1] = aten::neg(%0:f32[1])
    %2:f32[1] = aten::exp(%0:f32[1]+1)
    aten::zero_(%0!:f32[2])
    test::a(%1!:f32[1]) collective
    test::b(%3!:f32[1]) collective
  )");
  EXPECT_EQ(dependencies(program), (std::vector<std::vector<int>>{{}, {}, {0, 1}, {0}, {3}}));
}

TEST(Dependencies, LeaveLoopsOnSeparatePartsOfAnOutsideBufferApart) {
  const Program program = parse_program(R"calls(
    outside %0 32
    stepgraph::loops_([%0!:f32[4]], [], "4 v0=constant.f32(0) store.f32(v0)")
    stepgraph::loops_([%0!:f32[4]+4], [], "4 v0=constant.f32(1) store.f32(v0)")
    stepgraph::loops_([%0!:f32[2]+5], [], "2 v0=constant.f32(2) store.f32(v0)")
    %1:f32[] = aten::max(%0:f32[8])
    stepgraph::loops_([%0!:f32[2]], [], "2 v0=constant.f32(3) store.f32(v0)"))calls");
  EXPECT_EQ(dependencies(program), (std::vector<std::vector<int>>{{}, {}, {1}, {0, 1, 2}, {0, 3}}));
}

}  // namespace
}  // namespace stepgraph
