#include "stepgraph/executor/job/profile.h"

#include <algorithm>
#include <map>
#include <tuple>

#include <ATen/ATen.h>

#include "stepgraph/executor/job/job.h"
#include "stepgraph/executor/job/pacing.h"
#include "stepgraph/graphs/passes/own_calls.h"
#include "stepgraph/graphs/plan/cost.h"
#include "stepgraph/graphs/program/views.h"
#include "stepgraph/graphs/torch/bridge.h"
#include "stepgraph/kernels/timing.h"

namespace stepgraph {
namespace {

constexpr int replays = 9;

// The clock is read after each call, and twice before the first, which shows what a reading takes.
// The readings become the last output.
Program add_stamps(Program program) {
  const int64_t count = std::ssize(program.nodes) + 2;
  const View clocks =
      contiguous_view(static_cast<int>(program.buffers.size()), DType::i64, {count});
  program.buffers.push_back({.bytes = clocks.bytes()});
  program.outputs.push_back(clocks);
  std::vector<Node> calls = std::exchange(program.nodes, {});
  for (int64_t i = 0; i < count; ++i) {
    if (i >= 2) program.nodes.push_back(std::move(calls[i - 2]));
    View clock = narrowed(clocks, 0, i, 1);
    clock.written = true;
    program.nodes.push_back({.op = std::string(own_calls::stamp_op), .arguments = {{clock}}});
  }
  return program;
}

// Each call's median, in microseconds.
at::Tensor time_calls(Executor& executor) {
  const Inputs batch = executor.job().examples()[0];
  std::vector<at::Tensor> clocks;
  clocks.reserve(replays);
  for (int i = 0; i < replays; ++i) clocks.push_back(executor.replay(batch).outputs().back());
  executor.synchronize();
  const at::Tensor times = std::get<0>(at::stack(clocks).cpu().diff().median(0)).to(at::kDouble);
  return (times.slice(0, 1) - times[0]).clamp_min(0) / 1e3;
}

double microseconds_of(const std::function<void()>& work, c10::Device device) {
  work();
  if (device.is_cpu()) {
    const Stopwatch watch;
    work();
    return 1e6 * watch.seconds();
  }
  const auto stream = c10::cuda::getCurrentCUDAStream(device.index());
  return time_on_stream([&](cudaStream_t) { work(); }, stream);
}

double copy_rate(c10::Device device) {
  const int64_t bytes = int64_t{device.is_cuda() ? 512 : 64} << 20;
  const at::Tensor both = at::ones({2, bytes / 4}, at::dtype(at::kFloat).device(device));
  return 2 * static_cast<double>(bytes) / microseconds_of([&] { both[0].copy_(both[1]); }, device);
}

double product_rate(c10::Device device, DType type, bool tf32) {
  const int64_t side = device.is_cuda() ? 8192 : 256;
  const MathModeGuard math({.tf32_matmul = tf32});
  const auto options = at::dtype(to_scalar_type(type)).device(device);
  const at::Tensor matrix = at::arange(side * side, device).sin().to(options).view({side, side});
  at::Tensor result = at::empty_like(matrix);
  return 2 * std::pow(side, 3) /
         microseconds_of([&] { at::mm_out(result, matrix, matrix.t()); }, device);
}

}  // namespace

Profile profile(const std::filesystem::path& file, const JobOptions& options) {
  JobOptions stamped = options;
  stamped.overrides.emplace_back("streams.topology=serial");
  stamped.passes.after_fusion.push_back({"stamps", add_stamps});
  Executor executor = Executor::from_yaml(file, stamped);
  const c10::Device device = executor.device();
  const c10::DeviceGuard on_device(device);
  const at::Tensor times = time_calls(executor);

  Profile result{.bytes_per_us = copy_rate(device)};
  std::map<std::pair<DType, bool>, double> product_rates;
  std::map<std::tuple<std::string, double, double>, ProfileRow> rows;
  for (int64_t i = 0; i < times.numel(); ++i) {
    const Node& node = executor.plan().program.nodes[2 * i + 2];
    const auto [bytes, operations, type] = cost_of(node);
    ProfileRow& row = rows[{node.title(), bytes, operations}];
    if (row.count == 0) row = {node.title(), node.scope, 0, 0, bytes, operations};
    row.us += (times[i].item<double>() - row.us) / static_cast<double>(++row.count);
    row.limit_us = bytes / result.bytes_per_us;
    if (operations == 0) continue;
    double& rate = product_rates[{type, node.math.tf32_matmul}];
    if (rate == 0) rate = product_rate(device, type, node.math.tf32_matmul);
    row.limit_us = std::max(row.limit_us, operations / rate);
  }
  for (auto& [key, row] : rows) result.rows.push_back(std::move(row));
  std::ranges::stable_sort(result.rows, std::greater(), &ProfileRow::gap_us);
  return result;
}

}  // namespace stepgraph
