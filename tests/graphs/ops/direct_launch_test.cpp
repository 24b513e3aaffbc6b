// The generated kernels of steps that were compiled for the CPU, each launched alone on a GPU.
// compute-sanitizer's racecheck can follow that, where it fails on a whole step's compiling.
#include "stepgraph/graphs/matmuls/multiplication.h"
#include "stepgraph/graphs/run/stepwise.h"
#include "stepgraph/tests/graphs/ops/generated_kernels.h"
#include "stepgraph/tests/graphs/ops/random_layer.h"

namespace stepgraph {
namespace {

using namespace test;

Program program_of(const Tensors& leaves, const std::function<Tensor(const Tensors&)>& layer,
                   int seed, bool fp8 = false) {
  const auto step = [&](const Inputs&) {
    const Tensors own = mapped(leaves, [](auto& each) { return each.detach().requires_grad_(); });
    return torch::autograd::grad({layer(own).square().sum()}, own);
  };
  PassOptions passes{.fp8 = fp8, .target = dice(seed, Target().most_cluster)};
  passes.target.capability = 90;
  return Executor(step, {}, {.device = at::kCPU, .passes = passes, .check = false}).plan().program;
}

// What a call writes, from multiples of 1/4 in all of its buffers.
Tensors results_of(const Node& node, std::vector<Buffer> buffers, c10::Device device) {
  at::manual_seed(0);
  std::vector<c10::Storage> storages(buffers.size());
  for_each_view(node.arguments, [&](const View& view) {
    Buffer& buffer = buffers[view.buffer];
    buffer.role = Buffer::Role::outside;
    const Tensor values = at::randint(-2, 3, {buffer.bytes / size_of(view.dtype)}, at::kFloat) / 4;
    storages[view.buffer] = (values.numel() == 1 ? values.abs() : values)
                                .to(to_scalar_type(view.dtype))
                                .to(device)
                                .storage();
  });
  run_stepwise({.buffers = buffers, .nodes = {node}}, storages, device, {});
  Tensors results;
  for_each_view(node.arguments, [&](const View& view) {
    if (view.written)
      results.push_back(tensor_on(storages[view.buffer], view).cpu().to(at::kFloat));
  });
  return results;
}

// Of the calls whose source has this word. Returns how many there are.
int compare_calls(const Program& program, std::string_view word, c10::Device device) {
  int count = 0;
  for (const Node& node : program.nodes) {
    const auto has_word = [&](const KernelSource& each) {
      return each.text.find(word) != std::string::npos;
    };
    if (std::ranges::none_of(loops::sources_of(node), has_word)) continue;
    const Tensors found = results_of(node, program.buffers, device);
    EXPECT_TRUE(are_close(found, results_of(node, program.buffers, at::kCPU), 0x1p-7)) << word;
    EXPECT_TRUE(
        std::ranges::equal(found, results_of(node, program.buffers, device), &Tensor::equal));
    ++count;
  }
  return count;
}

class DirectLaunches : public OnEachDevice {
  void SetUp() override {
    OnEachDevice::SetUp();
    if (!IsSkipped() && on_gpu() && compute_capability() < 90) GTEST_SKIP() << "needs clusters";
  }
};
INSTANTIATE_TEST_SUITE_P(, DirectLaunches, testing::Values("cpu", "gpu"),
                         [](const auto& run) { return run.param; });

TEST_P(DirectLaunches, OfChainsThatSendTheirRows) {
  int count = 0;
  for (int seed = 0; seed < 6; ++seed) {
    const auto options = at::dtype(type_for(seed));
    const Tensors leaves{at::randn({75, 102}, options), at::randn({102, 102}, options),
                         at::randn({40, 102}, options)};
    const auto layers = [](const Tensors& x) {
      return at::linear(at::linear(at::linear(x[0], x[1]).tanh(), x[1]).tanh(), x[2]);
    };
    count += compare_calls(program_of(leaves, layers, seed), "expect_rows(", device());
  }
  EXPECT_GE(count, 3);
}

TEST_P(DirectLaunches, OfConvolutionsOfFewChannels) {
  const auto images = [](at::IntArrayRef sizes) {
    return at::randn(sizes, at::kBFloat16).contiguous(at::MemoryFormat::ChannelsLast);
  };
  const Tensors leaves{images({3, 3, 37, 30}), images({40, 3, 5, 5}), images({2, 40, 3, 3})};
  const auto layers = [](const Tensors& x) {
    return at::conv2d(at::conv2d(x[0], x[1], {}, 2, 1), x[2], {}, 1, 1);
  };
  EXPECT_EQ(compare_calls(program_of(leaves, layers, 0), "few_channels", device()), 4);
}

// They have more tasks than a GPU has multiprocessors.
TEST_P(DirectLaunches, OfStreamedAttention) {
  if (on_gpu() && compute_capability() != 90) GTEST_SKIP() << "needs Hopper";
  for (int seed = 0; seed < 4; ++seed) {
    const int64_t width = seed < 2 ? 64 : 72;
    const Tensors leaves = mapped(std::array{4, 2, 2}, [&](int heads) {
      return at::randn({on_gpu() ? 24 : 1, heads, 270, width}, at::kHalf);
    });
    const auto attend = [&](const Tensors& x) {
      return at::scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, seed % 2 == 0, {}, true);
    };
    EXPECT_EQ(compare_calls(program_of(leaves, attend, seed), "StreamedAttention", device()), 2);
  }
}

TEST_P(DirectLaunches, OfFp8sCopiesAndMaxima) {
  const Tensors leaves{at::randn({272, 208}, at::kBFloat16), at::randn({176, 208}, at::kBFloat16)};
  const auto layer = [](const Tensors& x) { return at::linear(x[0], x[1]); };
  const Program program = program_of(leaves, layer, 0, true);
  EXPECT_EQ(compare_calls(program, "quantize", device()), 3);
  EXPECT_GE(compare_calls(program, "raise_to", device()), 2);
}

TEST_P(DirectLaunches, OfTransposingCopies) {
  for (const auto& [rows, columns] : {std::pair(32, 64), {250, 100}, {1001, 72}}) {
    for (const DType type : {DType::f32, DType::bf16}) {
      Program program;
      const View from = program.add_temporary(type, {rows, columns});
      const View to = program.add_temporary(type, {columns, (rows + 7) / 8 * 8});
      program.nodes = {matmuls::copy_call(permuted(narrowed(to, 1, 0, rows), {1, 0}), from, {})};
      EXPECT_EQ(compare_calls(program, "store_transposed", device()), 1);
    }
  }
}

}  // namespace
}  // namespace stepgraph
