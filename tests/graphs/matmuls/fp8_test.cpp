// Which matmuls take FP8, by the estimates. tests/graphs/ops/fp8_test.cpp has their arithmetic.
#include <cmath>

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/matmuls/sharing.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/tests/graphs/fusion/rewrites.h"

namespace stepgraph {
namespace {

using namespace test;
using testing::ElementsAre;

// A square layer's three matmuls. Loops make its input, %3, and its gradient, %5.
Program square_layer(int64_t size, const std::string& between = "") {
  return lowered(fmt::format(R"(
    input %0 {1}
    outside %1 {1}
    outside %2 {1}
    %3:{0} = aten::neg(%0:{0})
    %4:{0} = aten::mm(%3:{0}, %1:{0}{2})
    {3}
    %5:{0} = aten::neg(%4:{0}) backward
    %6:{0} = aten::mm(%5:{0}, %1:{0}) backward
    %7:{0} = aten::mm(%5:{0}{2}, %3:{0}) backward
    return %6:{0}, %7:{0})",
                             fmt::format("bf16[{0},{0}]", size), 2 * size * size,
                             fmt::format("{{1,{}}}", size), between));
}

Rewrite fp8_on(int capability) {
  return pass_named("fp8", {.fp8 = true, .target = {.capability = capability}});
}

// Each call that quantizes: its matrix, its format and its copies.
std::vector<std::string> copies_of(const Program& program) {
  using own_calls::Quantize;
  verify_program(program, "The pass");
  std::vector<std::string> copies;
  for (const Node& node : program.nodes) {
    if (node.op != Quantize::op) continue;
    std::string text = fmt::format("%{}", own_calls::view_at(node, Quantize::matrix).buffer);
    for (const auto place : {Quantize::by_rows, Quantize::by_columns}) {
      const View* copy = node.arguments[place].get<View>();
      text += fmt::format(" {}", copy != nullptr ? name_of(copy->dtype) : "-");
    }
    copies.push_back(std::move(text));
  }
  return copies;
}

int64_t calls_to(const Program& program, std::string_view op) {
  return std::ranges::count(program.nodes, op, &Node::op);
}

TEST(Fp8, SharesTheCopiesOfALayerAndFindsMaximaInTheirProducers) {
  const Program after = fp8_on(90)(square_layer(4096));
  EXPECT_THAT(copies_of(after),
              ElementsAre("%3 f8e4m3 f8e4m3", "%1 f8e4m3 f8e4m3", "%5 f8e5m2 f8e5m2"));
  EXPECT_EQ(calls_to(after, own_calls::ScaledMatmul::op), 3);
  // One clears the maxima, two are the producers, and one finds the weight's.
  EXPECT_EQ(calls_to(after, loops::loops_op), 4) << calls_of(after);
}

TEST(Fp8, CopiesAMatrixAgainAfterAWrite) {
  const Program before = square_layer(8192, "aten::neg_(%1!:bf16[16]+4096)");
  EXPECT_THAT(copies_of(fp8_on(90)(before)),
              ElementsAre("%3 f8e4m3 f8e4m3", "%1 f8e4m3 -", "%5 f8e5m2 f8e5m2", "%1 - f8e4m3"));
}

TEST(Fp8, IsOffUnlessChosenAndWhereItCannotGain) {
  expect_no_change(pass_named("fp8", {.target = {.capability = 90}}), square_layer(4096));
  expect_no_change(fp8_on(80), square_layer(4096));
  expect_no_change(fp8_on(90), square_layer(512));
  expect_no_change(fp8_on(90), square_layer(4104));
}

TEST(Fp8, LeavesThoseThatKeepTheirPrecisionAndFloat32Beside16Bits) {
  const auto taken = [](const char* type) {
    const Program before = lowered(fmt::format(R"(
      input %0 16384
      %1:f32[64,64] = aten::mm(%0:f32[64,64], %0:f32[64,64])
      %2:{0} = aten::mm(%0:{0}, %0:{0})
      %3:{0} = aten::mm(%2:{0}, %0:{0}) keeps_precision
      return %1:f32[64,64], %3:{0})",
                                               fmt::format("{}[64,64]", type)));
    std::vector<int> results;
    const Program after = pass_named("fp8", {.fp8 = true, .target = {.is_cpu = true}})(before);
    for (const Node& node : after.nodes) {
      if (node.op == own_calls::ScaledMatmul::op)
        results.push_back(own_calls::view_at(node, 0).buffer);
    }
    return results;
  };
  EXPECT_THAT(taken("f32"), ElementsAre(1, 2));
  EXPECT_THAT(taken("bf16"), ElementsAre(2));
}

TEST(Fp8, LeavesTheGradientOfLogits) {
  const Program before = lowered(fmt::format(R"(
    input %0 33554432
    outside %1 33554432
    %2:{0} = aten::_log_softmax_backward_data(%0:{0}, %0:{0}, 1, 15) backward
    %3:{0} = aten::neg(%2:{0}) backward
    %4:{0} = aten::mm(%3:{0}, %1:{0}) backward
    %5:{0} = aten::mm(%4:{0}, %1:{0}) backward
    return %5:{0})",
                                             "bf16[4096,4096]"));
  const Program after = pass_named("fp8", {.fp8 = true, .target = {.is_cpu = true}})(before);
  EXPECT_THAT(copies_of(after), ElementsAre("%4 f8e5m2 -", "%1 - f8e4m3"));
}

TEST(Fp8, GoesByTimingUnlessRanksHaveToAgree) {
  // Only forward gains, and by more than all the copies cost.
  const auto time = [](const std::vector<Node>& calls, const std::vector<Buffer>&) {
    std::vector<double> times;
    times.reserve(calls.size());
    for (const Node& call : calls)
      times.push_back(call.op == own_calls::Matmul::op && !call.backward ? 100 : 1);
    return times;
  };
  const PassOptions options{.fp8 = true, .target = {.time = time, .capability = 90}};
  EXPECT_THAT(copies_of(pass_named("fp8", options)(square_layer(64))),
              ElementsAre("%3 f8e4m3 -", "%1 f8e4m3 -"));
  expect_no_change(pass_named("fp8", options),
                   square_layer(64, "test::meet(%2!:bf16[16]) collective"));
}

TEST(Sharers, AreTakenWhereTheyPayForTheirCopiesTogether) {
  const auto taken = [](double first, double second, double third) {
    return matmuls::choose_sharers(
        {{first, {0, 1}, {1, 1}}, {second, {2, 1}, {1, 2}}, {third, {2, 0}, {2, 2}}},
        std::vector<matmuls::CopyCosts>(3, {0, 10, 10, 12}));
  };
  EXPECT_THAT(taken(13, 13, 13), testing::Each(true));   // none would pay alone
  EXPECT_THAT(taken(11, 11, 11), testing::Each(false));  // each pays for its second layouts only
  EXPECT_THAT(taken(30, 30, 3), ElementsAre(true, true, false));
  EXPECT_THAT(taken(30, -HUGE_VAL, NAN), ElementsAre(true, false, false));
}

}  // namespace
}  // namespace stepgraph
