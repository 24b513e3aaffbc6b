// The passes that prepare calls for cuDNN and cuBLASLt.
#include "stepgraph/tests/graphs/fusion/rewrites.h"

namespace stepgraph {
namespace {

using namespace test;

const std::string images = "outside %0 512\noutside %1 64\noutside %2 8\n";
const std::string settings = "[1, 1], [0, 0], [1, 1], false, [0, 0], 1";

TEST(SplitConvolutions, GivesTheBiasAndEachGradientACall) {
  expect_calls(pass_named("split-convolutions"),
               parse_program(images + fmt::format(R"(
    %3:f32[2,2,4,4] = aten::convolution(%0:f32[2,4,4,4], %1:f32[2,4,1,1], %2:f32[2], {0})
    _, %4:f32[2,4,1,1], %5:f32[2] = aten::convolution_backward(%3:f32[2,2,4,4], %0:f32[2,4,4,4], %1:f32[2,4,1,1], [2], {0}, [false, true, true]))",
                                                  settings)),
               R"calls(
    %3:f32[2,2,4,4] = aten::convolution(%0:f32[2,4,4,4], %1:f32[2,4,1,1], none, [1, 1], [0,
        0], [1, 1], false, [0, 0], 1)
    _ = aten::add_.Tensor(%3!:f32[2,2,4,4], %2:f32[2,1,1], 1)
    _, %4:f32[2,4,1,1], _ = aten::convolution_backward(%3:f32[2,2,4,4], %0:f32[2,4,4,4],
        %1:f32[2,4,1,1], [2], [1, 1], [0, 0], [1, 1], false, [0, 0], 1, [false, true, false])
    %5:f32[2] = aten::sum.dim_IntList(%3:f32[2,2,4,4], [0, 2, 3], false, none))calls");
}

Program before_loops(Program program) {
  return pass_named("channels-last")(std::move(program));
}

TEST(ChannelsLast, MovesTheTemporariesThatOnlyTolerantCallsSee) {
  expect_calls(before_loops,
               parse_program(images + fmt::format(R"(
    %3:bf16[2,4,4,4] = aten::_to_copy(%0:f32[2,4,4,4])
    %4:bf16[2,2,4,4] = aten::convolution(%3:bf16[2,4,4,4], %1:bf16[2,4,1,1], none, {})
    %5:bf16[2,2,4,4] = aten::relu(%4:bf16[2,2,4,4])
    %6:bf16[2,2] = aten::mean.dim(%4:bf16[2,2,16], [2], false, none)
    %7:bf16[2,2,4,4] = aten::flip(%5:bf16[2,2,4,4], [0]))",
                                                  settings)),
               R"calls(
    %3:bf16[2,4,4,4]{64,1,16,4} = aten::_to_copy(%0:f32[2,4,4,4])
    %4:bf16[2,2,4,4]{32,1,8,2} = aten::convolution(%3:bf16[2,4,4,4]{64,1,16,4},
        %1:bf16[2,4,1,1], none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1)
    %5:bf16[2,2,4,4] = aten::relu(%4:bf16[2,2,4,4]{32,1,8,2})
    %6:bf16[2,2] = aten::mean.dim(%4:bf16[2,2,16]{32,1,2}, [2], false, none)
    %7:bf16[2,2,4,4] = aten::flip(%5:bf16[2,2,4,4], [0]))calls");
}

TEST(ChannelsLast, MovesAGroupNormOnlyIfItBecomesLoops) {
  const Program program = parse_program(
      images +
      fmt::format(R"(
    %3:bf16[2,2,4,4] = aten::convolution(%0:bf16[2,4,4,4], %1:bf16[2,4,1,1], none, {})
    %4:bf16[2,2,4,4], %5:bf16[2,1], %6:bf16[2,1] = {})",
                  settings,
                  "aten::native_group_norm(%3:bf16[2,2,4,4], none, none, 2, 2, 16, 1, 0.1)"));
  EXPECT_THAT(to_text(before_loops(program)), testing::HasSubstr("%4:bf16[2,2,4,4]{32,1,8,2}"));
  EXPECT_EQ(to_text(pass_named("channels-last", {.disabled = {"loops"}})(program)),
            to_text(program));
}

TEST(ChannelsLast, LeavesAnImageThatIsNarrowerThanAWindowOrAStrideOnTheCpu) {
  for (const char* windows : {"[1, 3], [0, 0], [1, 1]", "[1, 1], [0, 1], [1, 3]"}) {
    const Program program = parse_program(images + fmt::format(R"(
      %3:bf16[2,4,4,2] = aten::_to_copy(%0:f32[2,4,4,2])
      %4:bf16[2,2,4,1] = aten::convolution(%3:bf16[2,4,4,2], %1:bf16[2,4,1,2], none, {}, false, [0, 0], 1))",
                                                               windows));
    EXPECT_NE(to_text(before_loops(program)), to_text(program));
    expect_no_change(pass_named("channels-last", {.target = {.is_cpu = true}}), program);
  }
}

TEST(ChannelsLast, LeavesFloat32) {
  expect_no_change(before_loops, parse_program(images + fmt::format(R"(
    %3:f32[2,2,4,4] = aten::convolution(%0:f32[2,4,4,4], %1:f32[2,4,1,1], none, {}))",
                                                                    settings)));
}

TEST(FormMatmuls, TakeInABiasAndAReluUnlessAnotherCallSeesTheSum) {
  expect_calls(pass_named("matmuls"), parse_program(R"(
    outside %0 64
    %1:f32[4,4] = aten::addmm(%0:f32[4], %0:f32[4,4], %0:f32[4,4]{1,4}, 1, 1)
    %2:f32[4,4] = aten::relu(%1:f32[4,4])
    %3:f32[4,4] = aten::mm(%2:f32[4,4], %0:f32[4,4])
    %4:f32[4,4] = aten::relu(%3:f32[4,4])
    return %3:f32[4,4], %4:f32[4,4])"),
               R"calls(
    stepgraph::matmul_(%2!:f32[4,4], %0:f32[4,4], %0:f32[4,4]{1,4}, %0:f32[4], true)
    stepgraph::matmul_(%3!:f32[4,4], %2:f32[4,4], %0:f32[4,4], none, false)
    %4:f32[4,4] = aten::relu(%3:f32[4,4]))calls");
}

TEST(FormMatmuls, LeaveWhatCublasCannotTakeAsItIs) {
  expect_no_change(pass_named("matmuls"), parse_program(R"(
    outside %0 256
    %1:f32[4,4] = aten::addmm(%0:f32[4], %0:f32[4,4], %0:f32[4,4], 2, 1)
    %2:f32[4,4] = aten::addmm(%0:f32[4,4], %0:f32[4,4], %0:f32[4,4], 1, 1)
    %3:f32[4,4] = aten::mm(%0:f32[4,4]{8,2}, %0:f32[4,4])
    %4:f32[4,1] = aten::mm(%0:f32[4,4], %0:f32[4,1])
    %5:f64[4,4] = aten::mm(%0:f64[4,4], %0:f64[4,4]))"));
}

Program scaled_for_matmuls(const std::string& type, const std::string& between = "") {
  return lowered(fmt::format(R"(
    outside %0 2097152
    outside %1 32768
    %2:{0}[1024,1024] = aten::mul.Scalar(%0:{0}[1024,1024], 1.5)
    {1}
    %3:{0}[1024,16] = aten::mm(%2:{0}[1024,1024], %1:{0}[1024,16])
    %4:{0}[16,512] = aten::mm(%1:{0}[16,1024]{{1,16}}, %2:{0}[1024,512]{{1,1024}}+1024)
    return %3:{0}[1024,16], %4:{0}[16,512])",
                             type, between));
}

TEST(MoveScales, ScalesTheSmallFactors) {
  expect_calls(pass_named("move-scales"), scaled_for_matmuls("bf16"), R"calls(
    stepgraph::loops_([%5!:bf16[16384]], [%1:bf16[16384]], "16384 v0=load.bf16
        v1=constant.f32(1.5) v2=mul.f32(v0,v1) store.bf16(v2)")
    stepgraph::matmul_(%3!:bf16[1024,16], %0:bf16[1024,1024], %5:bf16[1024,16], none, false)
    stepgraph::loops_([%6!:bf16[16384]], [%1:bf16[16384]], "16384 v0=load.bf16
        v1=constant.f32(1.5) v2=mul.f32(v0,v1) store.bf16(v2)")
    stepgraph::matmul_(%4!:bf16[16,512], %6:bf16[16,1024]{1,16}, %0:bf16[1024,512]{1,1024}+1024,
        none, false))calls");
}

TEST(MoveScales, LeavesFloat16AndTensorsThatChange) {
  expect_no_change(pass_named("move-scales"), scaled_for_matmuls("f16"));
  for (const std::string buffer : {"%0", "%2"}) {
    expect_no_change(pass_named("move-scales"),
                     scaled_for_matmuls("bf16", "_ = aten::neg_(" + buffer + "!:bf16[1024])"));
  }
}

TEST(PadMatmuls, PadsOnceForAMatrixAndItsTranspose) {
  expect_calls(pass_named("pad-matmuls"), lowered(R"(
    outside %0 131072
    outside %1 131072
    %2:bf16[256,256] = aten::mm(%0:bf16[256,250], %0:bf16[250,256]{1,250})
    %3:bf16[256,250] = aten::mm(%1:bf16[256,256], %0:bf16[256,250])
    %4:bf16[4,3] = aten::mm(%1:bf16[4,3], %0:bf16[3,3])
    return %2:bf16[256,256], %3:bf16[256,250])"),
               R"calls(
    stepgraph::loops_([%5!:bf16[256,250]{256,1}], [%0:bf16[64000]], "64000 v0=load.bf16
        store.bf16(v0)")
    stepgraph::loops_([%5!:bf16[256,6]{256,1}+250], [], "1536 v0=constant.f32(0)
        store.bf16(v0)")
    stepgraph::matmul_(%2!:bf16[256,256], %5:bf16[256,256], %5:bf16[256,256]{1,256}, none,
        false)
    stepgraph::matmul_(%6!:bf16[256,256], %1:bf16[256,256], %5:bf16[256,256], none, false)
    stepgraph::loops_([%3!:bf16[64000]], [%6:bf16[256,250]{256,1}], "64000 v0=load.bf16
        store.bf16(v0)")
    stepgraph::matmul_(%4!:bf16[4,3], %1:bf16[4,3], %0:bf16[3,3], none, false))calls");
}

}  // namespace
}  // namespace stepgraph
