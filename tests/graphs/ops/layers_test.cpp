// Random layers that passes rewrite as a whole: patches, attention, heads, and matmuls that
// share an operand.
#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/program/operators.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/tests/graphs/ops/random_layer.h"

namespace stepgraph {
namespace {

using namespace test;

DEVICE_SUITE(RandomLayers);

TEST_P(RandomLayers, OfPixelsWithLabelsFuseTheirLoss) {
  for (int seed = 0; seed < 9; ++seed) {
    RandomLayer layer(seed, device());
    const int64_t classes = layer.one_of({2, 5, 40});
    const int64_t height = layer.one_of({1, 6, 33});
    layer.add_leaf({3, classes, height, 10}, 2,
                   seed % 2 == 0 ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast);
    const Tensor labels = at::randint(-1, classes, {3, height, 10}, at::kLong).to(device());
    const Program program = layer.compare(at::kFloat, [&](const Tensors& x) {
      const Tensor steps = at::arange(-3, 2 * classes - 3, 2, x[0].options()).view({-1, 1, 1});
      return at::cross_entropy_loss(x[0] + steps / classes, labels, {}, seed % 3, -1);
    });
    EXPECT_THAT(to_text(program), testing::Not(testing::ContainsRegex("= aten::(nll|arange)")));
  }
}

TEST_P(RandomLayers, OfAdaptersScaleNoLargeGradient) {
  for (int seed = 0; seed < 4; ++seed) {
    RandomLayer layer(seed, device());
    const int64_t rank = layer.one_of({4, 8, 20});
    layer.add_leaf({2, 600, 48});
    layer.add_leaf({rank, 48}, 0.1);
    layer.add_leaf({448, rank}, 0.1);
    const Program program =
        layer.compare(seed % 2 == 0 ? at::kBFloat16 : at::kFloat, [&](const Tensors& x) {
          return at::linear(at::linear(x[0], x[1]), x[2]) * (seed < 2 ? 2 : -0.3);
        });
    const auto scales_a_factor = [&](const loops::Loop& loop) {
      return loop.elements == 1200 * rank && loop.has(loops::Op::mul);
    };
    EXPECT_TRUE(std::ranges::any_of(program.nodes, [&](const Node& node) {
      return std::ranges::any_of(loops::loops_of(node), scales_a_factor);
    })) << to_text(program);
  }
}

TEST_P(RandomLayers, OfAttentionDropAMaskThatIsCausalOrEmpty) {
  for (int seed = 0; seed < 10; ++seed) {
    RandomLayer layer(seed, device());
    const int64_t length = layer.one_of({16, 27, 64});
    for (int i = 0; i < 3; ++i) layer.add_leaf({2, 3, length, 32});
    const Tensor shift = at::zeros({}, at::kLong).to(device());
    enum : uint8_t { causal, empty, shifted, windowed, of_state };
    const int kind = seed % 5;
    const Program program = layer.compare(type_for(seed), [&](const Tensors& x) {
      const Tensor places = at::arange(length, shift.options());
      const Tensor ago = places.unsqueeze(1) - (kind == of_state ? places + shift : places);
      const Tensor seen = ago >= (kind == empty ? -length : kind == shifted ? -1 : 0);
      return at::scaled_dot_product_attention(x[0], x[1], x[2],
                                              kind == windowed ? seen & (ago < 9) : seen);
    });
    const auto has_mask = [](const Node& node) {
      const AttentionPlaces* places = attention_places(node.op);
      return places != nullptr && node.arguments[places->mask].get<View>() != nullptr;
    };
    EXPECT_EQ(std::ranges::count_if(program.nodes, has_mask), kind < shifted ? 0 : 2) << seed;
  }
}

TEST_P(RandomLayers, OfHeadsGoInChunksWhereMemoryIsShort) {
  for (int seed = 0; seed < 12; ++seed) {
    RandomLayer layer(seed, device());
    const int64_t words = layer.one_of({2048, 2051, 9000});
    const int64_t length = layer.one_of({24, 40});
    layer.add_leaf({8, length, 24});
    layer.add_leaf({words, 24}, 0.2);
    const Tensor labels = at::randint(-1, words, {8, length + 1}, at::kLong).to(device());
    const Program program = layer.compare(
        type_for(seed),
        [&](const Tensors& x) {
          const Tensor logits = at::linear(x[0], x[1]).flatten(0, 1);
          const at::ScalarType wide = at::promote_types(logits.scalar_type(), at::kFloat);
          return at::cross_entropy_loss(logits.to(wide), labels.slice(1, 1).flatten(), {}, 1, -1) *
                 64;
        },
        0);
    EXPECT_EQ(count_of(program, own_calls::Matmul::adding_op), 8) << seed << to_text(program);
  }
}

TEST_P(RandomLayers, OfWeightedEdgesGatherAgainInBackward) {
  for (int seed = 0; seed < 9; ++seed) {
    RandomLayer layer(seed, device());
    const int64_t nodes = layer.one_of({7, 40});
    const int64_t edges = nodes * layer.one_of({4, 9});
    layer.add_leaf({nodes, layer.one_of({1, 4}), layer.one_of({10, 32})});
    layer.add_leaf({edges, 1, 1}, 0.3);
    const Tensor ends = at::randint(nodes, {2, edges}, at::kLong).to(device());
    const Program program = layer.compare(type_for(seed), [&](const Tensors& x) {
      const Tensor messages = x[0].tanh().index_select(0, ends[0]) * x[1];
      return at::zeros_like(x[0]).index_add(0, ends[1], messages);
    });
    const auto gathers_twice = [](const Node& node) {
      return std::ranges::any_of(loops::loops_of(node), [](const loops::Loop& loop) {
        return std::ranges::count(loop.values, loops::Op::gather, &loops::Instruction::op) > 1;
      });
    };
    EXPECT_TRUE(std::ranges::any_of(program.nodes, gathers_twice)) << seed << to_text(program);
  }
}

TEST_P(RandomLayers, OfPatchesBecomeMatmuls) {
  for (int seed = 0; seed < 12; ++seed) {
    RandomLayer layer(seed, device());
    const int64_t channels = layer.one_of({1, 3, 4});
    const std::array patch{layer.one_of({2, 4}), layer.one_of({1, 3, 4})};
    const auto layout =
        seed % 4 < 2 ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast;
    layer.add_leaf({layer.one_of({1, 3}), channels, layer.one_of({4, 9}), 13}, 1, layout);
    layer.add_leaf({10, channels, patch[0], patch[1]}, 0.2, layout);
    layer.add_leaf({10});
    const Program program = layer.compare(type_for(seed), [&](const Tensors& x) {
      return at::conv2d(x[0], x[1], seed % 2 == 0 ? x[2] : Tensor(), patch).flatten(2).mT() * x[2];
    });
    EXPECT_EQ(count_of(program, "aten::convolution"), 0) << seed;
  }
}

TEST_P(RandomLayers, ThatShareAnInputJoinTheirMatmuls) {
  for (int seed = 0; seed < 4; ++seed) {
    RandomLayer layer(seed, device());
    const bool attends = seed >= 2;
    layer.add_leaf({2048, 128});
    for (const int64_t width : {32, attends ? 16 : 32, attends ? 16 : 32}) {
      layer.add_leaf({width, 128}, 0.1);
      layer.add_leaf({width});
    }
    const Program program = layer.compare(at::kBFloat16, [&](const Tensors& x) {
      const Tensor input = x[0].tanh();
      const auto linear = [&](size_t i) {
        return seed % 2 == 0 ? at::linear(input, x[i]) + x[i + 1]
                             : at::linear(input, x[i], x[i + 1]);
      };
      if (!attends) return at::silu(linear(1)) * linear(3) * linear(5).sigmoid();
      const auto heads = [&](size_t i) { return linear(i).view({64, 32, -1, 16}).transpose(1, 2); };
      return at::scaled_dot_product_attention(heads(1), heads(3), heads(5), {}, 0, true, {}, true);
    });
    EXPECT_EQ(count_of(program, own_calls::Matmul::op), 3) << seed << to_text(program);
  }
}

}  // namespace
}  // namespace stepgraph
