#include "stepgraph/trainer/job/profile.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include <c10/cuda/CUDACachingAllocator.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/median.h"
#include "stepgraph/support/stopwatch.h"

namespace stepgraph {
namespace {

constexpr int runs = 7;
constexpr double run_seconds = 0.1;
constexpr int64_t fewest_steps = 5;
constexpr int bursts = 5;
constexpr int64_t burst_steps = 50;  // too few to fill the queue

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

// Issues one step, and returns its output.
using Step = std::function<at::Tensor()>;

void read(const at::Tensor& output) {
  if (std::isfinite(output.flatten()[0].item<double>())) return;
  throw Error("The step's output is not finite, so its time says little. Lower optimizer.lr.");
}

double seconds_per_step(const Step& step, int64_t steps) {
  const Stopwatch watch;
  for (int64_t i = 1; i < steps; ++i) step();
  read(step());
  return watch.seconds() / static_cast<double>(steps);
}

double host_seconds(const Step& step, int64_t steps) {
  std::vector<double> times;
  for (int burst = 0; burst < bursts; ++burst) {
    for (int64_t i = 1; i <= steps; ++i) {
      const Stopwatch watch;
      const at::Tensor output = step();
      times.push_back(watch.seconds());
      if (i == steps) read(output);
    }
  }
  return median(times);
}

// On all of this process's GPUs, since a job chooses its own while it loads.
double reserved_mib() {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  if (!allocator::get()->initialized()) return 0;
  allocator::emptyCache();
  int64_t bytes = 0;
  for (c10::DeviceIndex gpu = 0; gpu < c10::cuda::device_count(); ++gpu) {
    bytes += allocator::getDeviceStats(gpu).reserved_bytes[0].current;
  }
  return static_cast<double>(bytes) / (1 << 20);
}

struct Start {
  double reserved = reserved_mib();
  Stopwatch watch;
};

BenchResult measure(const Start& start, const Job& job, const Step& step) {
  BenchResult result;
  seconds_per_step(step, fewest_steps);
  result.startup_s = start.watch.seconds();
  if (job.device().is_cuda()) result.held_mib = reserved_mib() - start.reserved;

  const double guess = seconds_per_step(step, 2 * fewest_steps);
  const int64_t steps =
      job.agreed_count(std::max(fewest_steps, static_cast<int64_t>(run_seconds / guess)));
  std::vector<double> times(runs);
  for (double& time : times) time = seconds_per_step(step, steps);
  result.us = 1e6 * median(times);
  result.spread = std::ranges::max(times) / std::ranges::min(times);
  result.host_us = 1e6 * host_seconds(step, std::min(steps, burst_steps));
  return result;
}

}  // namespace

Timeline measure_timeline(const std::filesystem::path& file, const JobOptions& options) {
  Executor executor = compile_with_clock(file, options);
  std::vector<Timeline> timelines = time_replays(executor);
  std::ranges::sort(timelines, {}, &Timeline::total_us);
  return timelines[timelines.size() / 2];
}

Profile profile(const std::filesystem::path& file, const JobOptions& options) {
  JobOptions serial = options;
  serial.overrides.emplace_back("streams.topology=serial");
  Executor executor = compile_with_clock(file, serial);
  return profile(executor, time_replays(executor));
}

BenchResult bench_replay(const std::filesystem::path& file, const JobOptions& options) {
  const Start start;
  Executor executor = Executor::from_yaml(file, options);
  return measure(start, executor.job(), [&] { return executor.replay().output(); });
}

BenchResult bench_eager(const std::filesystem::path& file, const JobOptions& options) {
  const Start start;
  const std::shared_ptr<Job> job = Job::load(file, options);
  return measure(start, *job, [&] {
    job->begin_step();
    at::Tensor output;
    for (const Inputs& inputs : job->next_step()) output = job->compute(inputs).detach();
    job->update();
    return output;
  });
}

}  // namespace stepgraph
