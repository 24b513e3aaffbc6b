// What a follower tells of its calls: the counts, the plans and the times.
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "stepgraph/executor/follow/follower.h"
#include "stepgraph/support/cuda.h"
#include "stepgraph/support/error.h"

namespace stepgraph {

Stats Follower::stats() const {
  Stats stats = stats_;
  stats.captures += cache_->captures();
  return stats;
}

const Plan& Follower::plan(size_t graph) const {
  if (graph >= cache_->compiled().size()) {
    throw InputError(fmt::format("There is no graph {}: the step has {} so far.", graph,
                                 cache_->compiled().size()));
  }
  return cache_->compiled()[graph]->graph->variant().plan;
}

std::string Follower::explain(std::optional<size_t> graph) const {
  std::string text = stats().str();
  for (size_t i = graph.value_or(0); i < (graph ? *graph + 1 : cache_->compiled().size()); ++i) {
    text += fmt::format("\nGraph {}\n{}", i, describe(plan(i)));
    const Segment& segment = *cache_->compiled()[i];
    text += segment.needs_real_ranks
                ? "It stays plain: it checks what other ranks send, so no rank can test it alone.\n"
            : !segment.is_optimised ? "It is plain, and will be optimised if it comes often.\n"
            : options_.check        ? "One replay was compared with eager while compiling.\n"
                                    : "No replay was compared with eager while compiling.\n";
  }
  return text;
}

Timeline Follower::timeline(size_t graph) {
  plan(graph);
  synchronize();
  return timeline_of(cache_->compiled()[graph]->graph->variant());
}

void Follower::start_timing() {
  const c10::DeviceGuard on_device(device());
  handle_ = std::make_shared<ReplayEvents>(device(), timing_, cache_->queue().hooks());
  handle_->begin(++handles_, {}, timing_);
  cache_->report_to(handle_, timing_);
  if (handle_->start)
    check_cuda(cudaEventRecord(handle_->start.get(), c10::cuda::getCurrentCUDAStream()),
               "timing a call");
}

Replay Follower::with_handle(const std::function<std::vector<at::Tensor>()>& call) {
  const bool timed = timing_;
  const auto start = Clock::now();
  start_timing();
  const auto forget = c10::make_scope_exit([&] { cache_->report_to(handle_ = nullptr, false); });
  std::vector<at::Tensor> outputs = call();
  if (handle_->end) {
    check_cuda(
        cudaEventRecord(handle_->end.get(), c10::cuda::getCurrentCUDAStream(device().index())),
        "ending a call");
  } else if (timed) {
    handle_->cpu_time = Clock::now() - start;
  }
  return {handle_, std::move(outputs)};
}

}  // namespace stepgraph
