#include "stepgraph/executor/job/profile.h"

#include <algorithm>
#include <map>
#include <tuple>

#include <ATen/ATen.h>
#include <c10/cuda/CUDAStream.h>

#include "stepgraph/executor/job/job.h"
#include "stepgraph/executor/job/pacing.h"
#include "stepgraph/graphs/plan/cost.h"
#include "stepgraph/graphs/torch/bridge.h"
#include "stepgraph/kernels/timing.h"

namespace stepgraph {
namespace {

std::vector<Timeline> time_replays(Executor& executor) {
  constexpr int replays = 9;
  const Inputs batch = executor.job().examples()[0];
  std::vector<Timeline> timelines;
  for (int i = 0; i < replays; ++i) {
    executor.replay(batch);
    timelines.push_back(executor.timeline());
  }
  return timelines;
}

Executor compile_with_clock(const std::filesystem::path& file, const JobOptions& options) {
  const std::shared_ptr<Job> job = Job::load(file, options);
  CompileOptions compiling = job->compile_options();
  compiling.timeline = true;
  return job->compile(compiling);
}

template <typename Measure>
const Timeline& median_by(std::vector<Timeline>& timelines, const Measure& measure) {
  const auto middle = timelines.begin() + std::ssize(timelines) / 2;
  std::ranges::nth_element(timelines, middle, {}, measure);
  return *middle;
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

Timeline measure_timeline(const std::filesystem::path& file, const JobOptions& options) {
  Executor executor = compile_with_clock(file, options);
  std::vector<Timeline> timelines = time_replays(executor);
  return median_by(timelines, &Timeline::total_us);
}

Profile profile(const std::filesystem::path& file, const JobOptions& options) {
  JobOptions serial = options;
  serial.overrides.emplace_back("streams.topology=serial");
  Executor executor = compile_with_clock(file, serial);
  const c10::Device device = executor.device();
  const c10::DeviceGuard on_device(device);
  std::vector<Timeline> timelines = time_replays(executor);
  const double reading_us = median_by(timelines, &Timeline::reading_us).reading_us;

  Profile result{.bytes_per_us = copy_rate(device)};
  std::map<std::pair<DType, bool>, double> product_rates;
  std::map<std::tuple<std::string, double, double>, ProfileRow> rows;
  for (size_t i = 0; i < executor.plan().program.nodes.size(); ++i) {
    const Node& node = executor.plan().program.nodes[i];
    const auto length = [i](const Timeline& timeline) { return timeline.calls[i].time.length(); };
    const double us = std::max(length(median_by(timelines, length)) - reading_us, 0.0);
    const auto [bytes, operations, type] = cost_of(node);
    ProfileRow& row = rows[{node.title(), bytes, operations}];
    if (row.count == 0) row = {node.title(), node.scope, 0, 0, bytes, operations};
    row.us += (us - row.us) / static_cast<double>(++row.count);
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
