// Generated matmuls beside cuBLASLt's, each as one of many in a graph.
#include <cmath>
#include <iostream>

#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/run/runner.h"
#include "stepgraph/kernels/kernel.h"
#include "stepgraph/tests/support/devices.h"

namespace stepgraph {
namespace {

struct Layer {
  const char* name;
  int64_t rows;
  int64_t inputs;
  int64_t outputs;
};

// The large layers of the races' transformers.
constexpr std::array layers{
    Layer{"gpt2-124m qkv", 8192, 768, 2304},  Layer{"gpt2-124m up", 8192, 768, 3072},
    Layer{"gpt2-124m down", 8192, 3072, 768}, Layer{"gpt-11m up", 2048, 384, 1536},
    Layer{"gpt-11m down", 2048, 1536, 384},   Layer{"llama gate+up", 8192, 576, 3072},
    Layer{"llama down", 8192, 1536, 576},     Layer{"qwen gate", 2048, 1024, 3072},
    Layer{"qwen down", 2048, 3072, 1024},     Layer{"vit up", 12608, 384, 1536},
    Layer{"vit down", 12608, 1536, 384}};

constexpr int tiles = 3;

// cuBLASLt's call, and then one for each of the likeliest tiles.
std::vector<Node> ways_to_multiply(Program& program, const View& left, const View& right) {
  View out = program.add_temporary(left.dtype, {left.sizes[0], right.sizes[1]});
  lower::Builder builder(out.sizes, {0, 1}, out.sizes[1]);
  builder.store(out, builder.matmul(left, right, false));
  out.written = true;
  std::vector<Node> calls{{.op = std::string(own_calls::Matmul::op),
                           .arguments = {{out}, {left}, {right}, {}, {false}}}};
  for (const matmuls::Tiled& tiled : matmuls::staged_tilings(builder.loop(), tiles))
    calls.push_back(loops::make_call({tiled.loop}, {}));
  calls.resize(1 + tiles, calls.back());
  return calls;
}

TEST(GpuKernels, BareStagedMatmulsKeepUpWithCublasLt) {
  REQUIRE_GPU();
  if (compute_capability() != 90) GTEST_SKIP() << "needs Hopper";
  const c10::cuda::CUDAStreamGuard on_stream(c10::cuda::getStreamFromPool());
  constexpr std::array kinds{"forward", "input gradient", "weight gradient"};
  Program program;
  std::vector<Node> calls;
  for (const auto& [name, rows, inputs, outputs] : layers) {
    const View x = program.add_temporary(DType::bf16, {rows, inputs});
    const View weight = program.add_temporary(DType::bf16, {outputs, inputs});
    const View gradient = program.add_temporary(DType::bf16, {rows, outputs});
    for (const auto& [left, right] : {std::pair(x, permuted(weight, {1, 0})),
                                      {gradient, weight},
                                      {permuted(gradient, {1, 0}), x}})
      std::ranges::move(ways_to_multiply(program, left, right), std::back_inserter(calls));
  }
  const std::vector<double> times = gpu_target({at::kCUDA, 0}).time(calls, program.buffers);
  std::array<double, kinds.size()> means{1, 1, 1};
  for (auto time = times.begin(); const Layer& layer : layers) {
    for (size_t kind = 0; kind < kinds.size(); ++kind, time += 1 + tiles) {
      const double share = *time / *std::min_element(time + 1, time + 1 + tiles);
      means.at(kind) *= std::pow(share, 1.0 / layers.size());
      std::cout << fmt::format("{:15} {:16} cuBLASLt {:5.1f} us, tiles {:5.1f}: {:.0f}%\n",
                               layer.name, kinds.at(kind), *time,
                               fmt::join(time + 1, time + 1 + tiles, " "), 100 * share);
    }
  }
  std::cout << fmt::format("Geometric means: {:.2f}\n", fmt::join(means, ", "));
  EXPECT_GT(std::min(means[0], means[1]), 0.9);
}

}  // namespace
}  // namespace stepgraph
