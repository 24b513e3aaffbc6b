// Where ATen's kernels for a GPU differ from the CPU's, the loops for a GPU give the GPU's values.
// The interpreter runs them here, so no GPU is needed.
#include <ATen/ATen.h>

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/ops/loops.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/tests/graphs/fusion/rewrites.h"

namespace stepgraph {
namespace {

using at::Tensor;

// The first result of one call, which reads `input` as %0.
Tensor as_on_a_gpu(const std::string& call, const Tensor& input) {
  const Program before = parse_program(fmt::format("input %0 {}\n{}", input.nbytes(), call));
  std::vector<Tensor> buffers{input};
  for (const std::optional<View>& result : before.nodes.at(0).results) {
    buffers.push_back(at::empty({result->numel()}, to_scalar_type(result->dtype)));
  }
  const loops::Loop loop = loops::single_loop(test::lower_for_gpu(before).nodes.at(0)).value();
  loops::interpret(loop, buffers);
  return buffers.at(1);
}

// What RMS norm makes of the first element, which is 1, of a row that has `other` in it.
float beside(float other, const std::string& row, int width) {
  const Tensor values = at::ones({16});
  values[width - 1] = other;
  const std::string call = fmt::format(
      "%1:f32[1,{0}], %2:f32[1,1] = aten::_fused_rms_norm({1}, [{0}], none, 1e-06)", width, row);
  return as_on_a_gpu(call, values)[0].item<float>();
}

TEST(GpuRules, RmsNormSpreadsAnInfinityWhereAtenRunsWelford) {
  EXPECT_EQ(beside(INFINITY, "%0:f32[1,8]", 8), 0);
  EXPECT_TRUE(std::isnan(beside(INFINITY, "%0:f32[1,3]", 3)));
  EXPECT_TRUE(std::isnan(beside(-INFINITY, "%0:f32[1,6]", 6)));
  EXPECT_TRUE(std::isnan(beside(INFINITY, "%0:f32[1,8]+1", 8)));
  EXPECT_EQ(beside(1e30, "%0:f32[1,3]", 3), 0);  // only its square is infinite
}

TEST(GpuRules, RoundAThresholdButNoTerm) {
  const Tensor x = at::full({2}, 0.3, at::kBFloat16);  // 0.30078125
  const auto of = [&](const std::string& call) {
    return as_on_a_gpu("%1:bf16[2] = aten::" + call, x)[0].item<float>();
  };
  EXPECT_EQ(of("threshold_backward(%0:bf16[2], %0:bf16[2], 0.3)"), 0);
  EXPECT_EQ(of("sub.Scalar(%0:bf16[2], 0.3, 1)"), at::BFloat16(0.30078125F - 0.3F));
}

TEST(GpuRules, GiveTheGradientsThatStayAtensOnTheCpu) {
  const Tensor x = at::arange(-4, 4, 0.5);  // with each kink
  const auto gives = [&](const std::string& call, const Tensor& expected) {
    const std::string text = fmt::format(fmt::runtime(call), "%0:f32[16]");
    return as_on_a_gpu("%1:f32[16] = aten::" + text, x).allclose(expected);
  };
  EXPECT_TRUE(gives("hardtanh_backward({0}, {0}, -1, 2)", at::hardtanh_backward(x, x, -1, 2)));
  EXPECT_TRUE(gives("hardswish_backward({0}, {0})", at::hardswish_backward(x, x)));
  for (const bool of_result : {false, true}) {
    EXPECT_TRUE(gives(fmt::format("elu_backward({{0}}, 0.5, 2, 3, {}, {{0}})", of_result),
                      at::elu_backward(x, 0.5, 2, 3, of_result, x)));
  }
}

TEST(GpuRules, DivideByANumberThroughItsReciprocal) {
  const Tensor quotient =
      as_on_a_gpu("%1:f32[2] = aten::div.Scalar(%0:f32[2], 13.0)", at::full({2}, 169.0F));
  EXPECT_EQ(quotient[0].item<float>(), std::nextafter(13.0F, 14.0F));
}

}  // namespace
}  // namespace stepgraph
