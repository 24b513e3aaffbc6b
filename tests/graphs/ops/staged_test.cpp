// Large matmuls with a loop as their epilogue. On the CPU this checks the passes alone.
#include "stepgraph/graphs/loops/staged.h"

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/loops/source.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/tests/graphs/ops/random_layer.h"

namespace stepgraph {
namespace {

using namespace test;

using loops::Loop;
using loops::Op;

int64_t count_staged(const Program& program, const std::function<bool(const Loop&)>& is) {
  return std::ranges::count_if(program.nodes, [&](const Node& node) {
    const std::optional<Loop> loop = loops::single_loop(node);
    return loop && loops::is_staged(*loop) && is(*loop);
  });
}

int64_t count_staged(const Program& program, Op op = Op::factor) {
  return count_staged(program, [&](const Loop& loop) { return loop.has(op); });
}

class StagedMatmuls : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    if (!IsSkipped() && on_gpu() && compute_capability() != 90) GTEST_SKIP() << "needs Hopper";
  }

  RandomLayer layer_for(int seed) const {
    RandomLayer layer(seed, device());
    layer.capability = 90;
    return layer;
  }
  int seeds() const { return on_gpu() ? 6 : 2; }
};
INSTANTIATE_TEST_SUITE_P(, StagedMatmuls, testing::Values("cpu", "gpu"),
                         [](const auto& run) { return run.param; });

// Two layers, whose sizes end inside a tile. The first one's factors lie either way in memory.
TEST_P(StagedMatmuls, TakeInTheirActivationsAndTheGradientsOfThose) {
  for (int seed = 0; seed < 2 * seeds(); ++seed) {
    RandomLayer layer = layer_for(seed);
    const bool is_batched = seed % 4 == 3;
    const int64_t rows = is_batched ? layer.one_of({104, 200}) : layer.one_of({1024, 1096, 2312});
    const int64_t columns = layer.one_of({520, 576, 776});
    const int64_t depth = layer.one_of({64, 200, 584});
    const bool turns_left = layer.one_of({0, 1}) == 1;
    const bool turns_right = layer.one_of({0, 1}) == 1;
    const auto add_factor = [&](int64_t first, int64_t second, bool is_turned, double scale) {
      std::vector sizes{is_turned ? second : first, is_turned ? first : second};
      if (is_batched) sizes.insert(sizes.begin(), 11);
      layer.add_leaf(sizes, scale);
    };
    add_factor(rows, depth, turns_left, 1);
    add_factor(depth, columns, turns_right, 1 / std::sqrt(depth));
    layer.add_leaf({columns});
    layer.add_leaf({columns, 64}, 0.05);
    const Program program =
        layer.compare(on_gpu() && seed % 3 == 0 ? at::kHalf : at::kBFloat16, [&](const Tensors& x) {
          const Tensor left = turns_left ? x[0].mT() : x[0];
          const Tensor right = turns_right ? x[1].mT() : x[1];
          const Tensor inner = is_batched ? left.bmm(right) * x[2] : at::addmm(x[2], left, right);
          return (seed % 2 == 0 ? at::gelu(inner) : inner.tanh()).matmul(x[3]);
        });
    const auto has_epilogue = [](auto& loop) { return loop.effects.size() > 1; };
    EXPECT_GE(count_staged(program, has_epilogue), 2) << seed;
    EXPECT_GE(count_staged(program, Op::column_sum), 1) << seed;
  }
}

TEST_P(StagedMatmuls, OfTf32WriteTheTransposesThatBackwardTakes) {
  for (int seed = 0; seed < seeds(); ++seed) {
    RandomLayer layer = layer_for(seed);
    layer.tf32 = true;
    const int64_t width = layer.one_of({260, 384});
    layer.add_leaf({layer.one_of({650, 1024}), width});
    for (int i = 0; i < 2; ++i) layer.add_leaf({width, width}, 0.05), layer.add_leaf({width});
    const Program program = layer.compare(at::kFloat, [](const Tensors& x) {
      return at::linear(at::linear(x[0], x[1], x[2]).tanh(), x[3], x[4]);
    });
    EXPECT_EQ(count_staged(program, Op::tf32_matmul), 6) << seed;
    const auto transposes = [](const Loop& loop) {
      return std::ranges::any_of(loop.effects, [&](const loops::Instruction& effect) {
        return loops::is_transposed(effect, loop.columns);
      });
    };
    EXPECT_EQ(count_staged(program, transposes), 3) << seed;
  }
}

TEST_P(StagedMatmuls, MakeBothHalvesOfAGatedUnit) {
  for (int seed = 0; seed < seeds(); ++seed) {
    RandomLayer layer = layer_for(seed);
    const int64_t inner = layer.one_of({200, 384});
    layer.add_leaf({layer.one_of({520, 1024}), 264});
    layer.add_leaf({2 * inner, 264}, 0.05);
    layer.add_leaf({2 * inner});
    const Program program = layer.compare(at::kBFloat16, [&](const Tensors& x) {
      const Tensors halves = at::linear(x[0], x[1], seed % 2 == 0 ? x[2] : Tensor()).chunk(2, 1);
      return at::silu(halves[0]) * halves[1] + x[2].narrow(0, 0, inner);
    });
    const auto has_twins = [](auto& loop) { return loops::Product(loop).twins.size() == 2; };
    EXPECT_EQ(count_staged(program, has_twins), 1) << seed;
  }
}

TEST_P(StagedMatmuls, AddTheirAdaptersInForwardAndBackward) {
  for (int seed = 0; seed < seeds(); ++seed) {
    RandomLayer layer = layer_for(seed);
    const int64_t rows = layer.one_of({520, 1024});
    const int64_t rank = layer.one_of({4, 16, 40});
    layer.add_leaf({rows, 264});
    layer.add_leaf({328, 264}, 0.05);
    layer.add_leaf({rank, 264}, 0.05);
    layer.add_leaf({328, rank}, 0.2);
    const Tensor kept = at::rand({rows, 264}).gt(0.1).to(device());
    const Program program = layer.compare(at::kBFloat16, [&](const Tensors& x) {
      const Tensor adapted = at::linear(at::linear(x[0] * kept, x[2]), x[3]) * 1.5;
      return at::layer_norm(at::linear(x[0], x[1]) + adapted, {328});
    });
    EXPECT_EQ(count_staged(program, Op::low_rank), 2) << seed;
  }
}

TEST_P(StagedMatmuls, OfConvolutionsSumForBatchNorm) {
  for (int seed = 0; seed < seeds(); ++seed) {
    RandomLayer layer = layer_for(seed);
    layer.tf32 = seed % 2 == 1;
    const int64_t channels = layer.one_of({40, 64});
    const std::vector<int64_t> stride{layer.one_of({1, 2}), 1};
    const std::vector<int64_t> padding{layer.one_of({0, 1}), 2};
    const std::vector<int64_t> dilation{1, layer.one_of({1, 2})};
    layer.add_leaf({9, channels, 25, 22}, 1, at::MemoryFormat::ChannelsLast);
    layer.add_leaf({72, channels, 3, 3}, 0.05, at::MemoryFormat::ChannelsLast);
    layer.add_leaf({48, 72, 3, 2}, 0.05);
    layer.add_leaf({72});
    const Program program =
        layer.compare(layer.tf32 ? at::kFloat : at::kBFloat16, [&](const Tensors& x) {
          const Tensor first = at::conv2d(x[0], x[1], {}, stride, padding, dilation);
          const Tensor normed =
              std::get<0>(at::native_batch_norm(first, x[3], x[3], {}, {}, true, 0.1, 1e-5));
          return at::conv2d(normed.tanh(), x[2], {}, 1, padding, dilation);
        });
    EXPECT_EQ(count_staged(program, Op::windows), stride[0] == 1 ? 4 : 3) << seed;
    EXPECT_EQ(count_staged(program, Op::column_sum), layer.tf32 ? 1 : 2) << seed;
  }
}

// Each channel is its bias alone, or that and a little more. Plain sums of squares would cancel.
TEST_P(StagedMatmuls, KeepTheVarianceOfChannelsThatHardlyVary) {
  RandomLayer layer = layer_for(0);
  layer.add_leaf({21, 64, 31, 29}, 1, at::MemoryFormat::ChannelsLast);
  layer.add_leaf({64, 64, 1, 1}, 0.05);
  const Tensor varies = at::arange(64).remainder(2).view({64, 1, 1, 1}).to(device());
  const Tensor bias = at::linspace(30, 300, 64).to(device(), at::kBFloat16);
  const auto deviations = [&](const Tensors& x) {
    // With eighths the convolution's sums are exact, in any order.
    const auto narrow = [](const Tensor& each) {
      return ((each * 8).round() / 8).to(at::kBFloat16);
    };
    const Tensor image = at::conv2d(narrow(x[0]), narrow(x[1] * varies)) + bias.view({-1, 1, 1});
    const Tensor ones = at::ones({64}, image.options().dtype(at::kFloat));
    const auto [normed, mean, scale] =
        at::native_batch_norm(image, ones, {}, {}, {}, true, 0.1, 1e-5);
    return scale.log() + 0 * normed.mean();
  };
  const auto sums_windows = [](auto& loop) {
    return loop.has(Op::windows) && loop.has(Op::column_sum);
  };
  EXPECT_EQ(count_staged(layer.compare(at::kFloat, deviations), sums_windows), 1);
}

// The two uses share their running statistics, and so the loop that adds up their sums.
TEST_P(StagedMatmuls, SumForEachUseOfOneBatchNorm) {
  RandomLayer layer = layer_for(0);
  for (int i = 0; i < 2; ++i) layer.add_leaf({9, 64, 25, 22}, 1, at::MemoryFormat::ChannelsLast);
  layer.add_leaf({72, 64, 3, 3}, 0.05);
  const Program program = layer.compare(at::kBFloat16, [&](const Tensors& x) {
    const Tensor mean = at::zeros({72}, x[0].options().requires_grad(false));
    const Tensor variance = at::ones_like(mean);
    const auto tower = [&](const Tensor& images) {
      return std::get<0>(at::native_batch_norm(at::conv2d(images, x[2]), {}, {}, mean, variance,
                                               true, 0.1, 1e-5))
          .tanh();
    };
    return tower(x[0]) * tower(x[1]);
  });
  EXPECT_EQ(count_staged(program, Op::column_sum), 2);
}

TEST_P(StagedMatmuls, LeaveImagesOfOneChannel) {
  RandomLayer layer = layer_for(0);
  layer.tf32 = true;
  layer.add_leaf({4, 36, 170, 170}, 1, at::MemoryFormat::ChannelsLast);
  layer.add_leaf({1, 36, 3, 3}, 0.1);
  const Program program =
      layer.compare(at::kFloat, [](const Tensors& x) { return at::conv2d(x[0], x[1]); });
  EXPECT_EQ(count_staged(program, Op::windows), 1);
}

TEST_P(StagedMatmuls, MoveAdaptersOnlyOutOfSumsThatAreRounded) {
  RandomLayer layer = layer_for(0);
  layer.add_leaf({1024, 264});
  layer.add_leaf({256, 264}, 0.05);
  layer.add_leaf({1024, 16});
  layer.add_leaf({256, 16}, 0.2);
  const auto halves = [](const Tensors& x) {
    const Tensors y = at::linear(x[0], x[1]).chunk(2, 1);
    const Tensors z = at::linear(x[2], x[3]).chunk(2, 1);
    return (y[0] + y[1]) + (z[0] + z[1]);
  };
  EXPECT_EQ(count_staged(layer.compare(at::kBFloat16, halves), Op::low_rank), 1);
  const auto widened = [](const Tensors& x) {
    return at::linear(x[0], x[1]).to(at::kDouble) + at::linear(x[2], x[3]).to(at::kDouble) * 1e-3;
  };
  EXPECT_EQ(count_staged(layer.compare(at::kBFloat16, widened), Op::low_rank), 0);
}

TEST(StagedLoops, DivideWholeNumbersExactly) {
  Loop loop;
  const auto load = [&](int buffer) {
    return lower::Value{&loop, loop.add({.op = Op::load, .view = {.buffer = buffer}})};
  };
  const int whole = (load(0) / load(1)).number;
  const int gated = (load(0) / (lower::exp(load(1)) + 1)).number;
  EXPECT_FALSE(may_approximate(loop, loop.values[whole]));
  EXPECT_TRUE(may_approximate(loop, loop.values[gated]));
}

// The second expert gets no rows.
TEST_P(StagedMatmuls, MultiplyEachGroupOfRowsByItsExpert) {
  for (int seed = 0; seed < seeds(); ++seed) {
    RandomLayer layer = layer_for(seed);
    const int64_t first = layer.one_of({3, 128, 333});
    const std::vector<int64_t> counts{first, 0, 1000 - first, 200};
    const Tensor ends = at::tensor(counts).cumsum(0).to(device(), at::kInt);
    layer.add_leaf({1200, 200});
    layer.add_leaf({4, 272, 200}, 0.05);
    const Program program = layer.compare(at::kBFloat16, [&](const Tensors& x) {
      if (x[0].scalar_type() != at::kDouble) return at::_grouped_mm(x[0], x[1].mT(), ends).tanh();
      Tensors parts = x[0].split_with_sizes(counts);
      for (int64_t i = 0; Tensor& part : parts) part = at::linear(part, x[1][i++]);
      return at::cat(parts).tanh();
    });
    EXPECT_EQ(count_staged(program), 3) << seed;
    EXPECT_EQ(count_of(program, "aten::_grouped_mm"), 0) << seed;
  }
}

}  // namespace
}  // namespace stepgraph
