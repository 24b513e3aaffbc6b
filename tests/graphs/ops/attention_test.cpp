// Generated attention, against torch's.
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/tests/graphs/ops/emulator/emulator.h"
#include "stepgraph/tests/graphs/ops/generated_kernels.h"
#include "stepgraph/tests/graphs/ops/random_layer.h"

namespace stepgraph {
namespace {

using namespace test;

// With an odd seed, q, k and v are parts of one projection, cut by `chunk` or by `unbind`.
Program compare_attention(int seed, c10::Device device, const std::vector<int64_t>& lengths,
                          int capability = 90) {
  RandomLayer layer(seed, device);
  layer.capability = device.is_cuda() ? std::min(capability, compute_capability()) : capability;
  const bool is_packed = seed % 2 == 1;
  const bool is_causal = seed % 4 < 2;
  const int64_t heads = layer.one_of({1, 3});
  const int64_t width = layer.one_of({16, 32, 48, 64});
  const int64_t queries = layer.one_of(lengths);
  const int64_t keys = is_packed || is_causal ? queries : layer.one_of(lengths);
  const auto scale = seed % 3 == 0 ? std::optional(0.3) : std::nullopt;
  if (is_packed) layer.add_leaf({2, queries, 3 * heads * width});
  for (const int64_t length : {queries, keys, keys}) {
    if (!is_packed) layer.add_leaf({2, length, heads * width});
  }
  return layer.compare(seed % 5 == 0 ? at::kHalf : at::kBFloat16, [&](const Tensors& given) {
    const Tensors x =
        seed % 8 == 3 ? given[0].view({2, -1, 3, heads, width}).permute({2, 0, 3, 1, 4}).unbind()
                      : mapped(is_packed ? given[0].chunk(3, 2) : given, [&](const Tensor& each) {
                          return each.view({2, -1, heads, width}).transpose(1, 2);
                        });
    return at::scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, is_causal, scale)
        .transpose(1, 2)
        .flatten(2);
  });
}

DEVICE_SUITE(ShortAttention);

TEST_P(ShortAttention, IsGeneratedAndWritesItsGradientsWhereTheyGo) {
  for (int seed = 0; seed < 16; ++seed) {
    const Program program =
        compare_attention(seed, device(), {2, 16, 37, 96, 129, 150}, seed < 12 ? 90 : 86);
    EXPECT_EQ(count_of(program, own_calls::Attention::op), 2) << seed;
    for (const Node& node : program.nodes)
      EXPECT_THAT(node.parts,
                  testing::Not(testing::Contains(testing::AnyOf("aten::cat", "aten::stack"))))
          << seed;
  }
}

TEST_P(ShortAttention, TakesTheLongestSequencesAndNoLongerOnesBeforeHopper) {
  if (on_gpu() && compute_capability() != 90) GTEST_SKIP() << "needs Hopper's shared memory";
  for (int seed = 0; seed < 4; ++seed)
    EXPECT_EQ(count_of(compare_attention(seed, device(), {197, 256}), own_calls::Attention::op), 2);
  EXPECT_EQ(count_of(compare_attention(0, device(), {257}, 80), own_calls::Attention::op), 0);
}

// Sizes that no block can hold. With an odd seed q, k and v are parts of one projection.
Program compare_streamed(int seed, c10::Device device) {
  RandomLayer layer(seed, device);
  layer.capability = 90;
  const bool is_packed = seed % 2 == 1;
  const bool is_causal = seed % 4 < 2;
  const int64_t batch = layer.one_of({1, 2, device.is_cuda() ? 37 : 1});
  const int64_t key_heads = layer.one_of({1, 2});
  const int64_t heads = key_heads * layer.one_of({1, 3});
  const int64_t width = layer.one_of({24, 64, 64, 72, 128});
  const int64_t queries = layer.one_of({257, 320, 384, 453});
  const int64_t keys = is_packed || is_causal ? queries : layer.one_of({5, 64, 77, 600});
  const std::array widths{heads * width, key_heads * width, key_heads * width};
  if (is_packed) layer.add_leaf({batch, queries, widths[0] + 2 * widths[1]});
  for (size_t i = 0; !is_packed && i < widths.size(); ++i)
    layer.add_leaf({batch, i == 0 ? queries : keys, widths.at(i)});
  return layer.compare(seed % 5 == 0 ? at::kHalf : at::kBFloat16, [&](const Tensors& given) {
    const Tensors x =
        mapped(is_packed ? given[0].split_with_sizes(widths, 2) : given,
               [&](const Tensor& each) { return each.unflatten(2, {-1, width}).transpose(1, 2); });
    return at::scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, is_causal, {}, true)
        .transpose(1, 2)
        .flatten(2);
  });
}

DEVICE_SUITE(StreamedAttention);

TEST_P(StreamedAttention, TakesRaggedSizesAndGroupedKeys) {
  if (on_gpu() && compute_capability() != 90) GTEST_SKIP() << "needs Hopper";
  for (int seed = 0; seed < (on_gpu() ? 24 : 8); ++seed) {
    const Program program = compare_streamed(seed, device());
    EXPECT_EQ(count_of(program, own_calls::Attention::op), 2) << seed;
    EXPECT_TRUE(on_gpu() || seed > 3 || kernels_compile(program, 90)) << seed;
  }
}

// The first keys score minus infinity, and one is so large that it takes all the weight.
void expect_extreme_scores_to_hold(c10::Device device) {
  at::manual_seed(0);
  const Tensor positive = at::rand({1, 2, 80, 16}).add(0.5).to(device, at::kBFloat16);
  const Tensor keys = positive.clone();
  keys.narrow(2, 0, 64).fill_(-HUGE_VAL);
  keys[0][1][70].fill_(3e10);
  const auto attend = [](const Tensor& query, const Tensor& key) {
    return at::scaled_dot_product_attention(query, key, query);
  };
  Target target = dice(0, 1);
  target.capability = device.is_cuda() ? compute_capability() : 80;
  Executor executor =
      compile(attend, {positive, keys}, {.passes = {.target = target}, .check = false});
  EXPECT_EQ(count_of(executor.plan().program, own_calls::Attention::op), 1);
  const Tensor wide = positive.to(at::kDouble);
  const Tensor wanted = (wide.matmul(keys.to(at::kDouble).mT()) / 4).softmax(-1).matmul(wide);
  EXPECT_TRUE(is_close(executor.replay().output().to(at::kDouble), wanted, 0x1p-7));
}

TEST_P(ShortAttention, TakesExtremeScores) {
  std::optional<EmulatedLoops> emulator;
  if (!on_gpu()) emulator.emplace();
  expect_extreme_scores_to_hold(device());
}

TEST(GeneratedKernels, OfAttentionHoldUnderEmulation) {
  static int seed = 0;
  const EmulatedLoops emulator;
  for (int i = 0; i < 4; ++i) {
    const Program program = compare_attention(seed++, c10::kCPU, {5, 16, 41, 70, 140}, 80);
    EXPECT_EQ(count_of(program, own_calls::Attention::op), 2);
    EXPECT_TRUE(i > 0 || kernels_compile(program, 80));
  }
}

TEST(GeneratedKernels, OfAttentionInWarpgroupsCompile) {
  for (const int seed : {1, 2})
    EXPECT_TRUE(kernels_compile(compare_attention(seed, c10::kCPU, {197, 256}), 90));
}

}  // namespace
}  // namespace stepgraph
