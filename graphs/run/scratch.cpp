#include "stepgraph/graphs/run/scratch.h"

#include <cmath>
#include <map>
#include <unordered_map>

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/zeros.h>

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/loops/kernel.h"
#include "stepgraph/graphs/plan/heap.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/kernels/autotune_cache.h"
#include "stepgraph/kernels/timing.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/torch_compat/capture.h"

namespace stepgraph {
namespace {

double time_call(const Scratch& scratch, GraphPool& pool) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  scratch.call();  // a matmul of cuBLASLt's chooses its algorithm
  const auto capture = [&](int repeats) {
    StreamCapture capturing(stream, pool);
    for (int i = 0; i < repeats; ++i) scratch.call();
    return capturing.finish();
  };
  const double microseconds = time_repeated(capture, stream);
  drop_cublas_workspaces(stream);
  return microseconds;
}

std::vector<double> time_calls(const std::vector<Node>& nodes, const std::vector<Buffer>& buffers,
                               c10::Device gpu) {
  const AutotuneCache cache;
  std::vector<std::string> keys;
  std::map<std::string, double> times;
  std::vector<std::pair<std::string, Program>> missing;
  std::vector<KernelSource> sources;
  for (const Node& node : nodes) {
    Program single = alone(node, buffers);
    const std::string& key = keys.emplace_back("time of " + to_text(single));
    const auto [time, is_new] = times.try_emplace(key);
    if (!is_new) continue;
    if (const auto known = cache.find_plain<double>(key)) {
      time->second = *known;
      continue;
    }
    missing.emplace_back(key, std::move(single));
    if (node.op == loops::loops_op) sources.push_back(generate(loops::loops_of(node)).source);
  }
  Kernel::load_all(sources);
  GraphPool pool(gpu.index());
  for (auto& [key, single] : missing) {
    try {
      times[key] = time_call(Scratch(std::move(single), gpu, Scratch::Fill::numbers), pool);
      cache.store_plain(key, times[key]);
    } catch (const c10::OutOfMemoryError&) {
      times[key] = HUGE_VAL;  // as for a lookup in a table that fits only once
    }
  }
  return mapped(keys, [&](const std::string& key) { return times[key]; });
}

}  // namespace

Program alone(const Node& node, const std::vector<Buffer>& buffers) {
  Program single{.nodes = {{.op = node.op, .arguments = node.arguments, .math = node.math}}};
  std::unordered_map<int, int> numbers;
  change_each_view(single.nodes[0].arguments, [&](View& view) {
    const auto [entry, is_new] = numbers.try_emplace(view.buffer, single.buffers.size());
    if (is_new) single.buffers.push_back({.bytes = buffers[view.buffer].bytes});
    view.buffer = entry->second;
  });
  return single;
}

Scratch::Scratch(Program single, c10::Device device, Fill fill) : single_(std::move(single)) {
  std::vector<int64_t> starts{0};
  for (const Buffer& buffer : single_.buffers)
    starts.push_back(starts.back() + aligned(buffer.bytes));
  block_ = at::zeros({starts.back()}, at::dtype(at::kByte).device(device));
  std::vector<void*> addresses(single_.buffers.size());
  for (size_t i = 0; i < addresses.size(); ++i)
    addresses[i] = block_.data_ptr<uint8_t>() + starts[i];
  calls_.emplace(single_, addresses, device, std::vector<at::Generator>());
  if (fill == Fill::zeros) return;

  // Bytes from this range make small numbers in any floating type.
  block_.random_(0x30, 0x3f, at::cuda::detail::createCUDAGenerator(device.index()));
  for_each_view(single_.nodes[0].arguments, [&](const View& view) {
    const at::Tensor bytes = block_.slice(0, starts[view.buffer], starts[view.buffer + 1]);
    if (!loops::is_floating(view.dtype)) bytes.zero_();
  });
}

Target gpu_target(c10::Device gpu) {
  return {.most_cluster = compute_capability() >= 90 ? Target().most_cluster : 1,
          .time = [gpu](const std::vector<Node>& nodes, const std::vector<Buffer>& buffers) {
            return time_calls(nodes, buffers, gpu);
          }};
}

}  // namespace stepgraph
