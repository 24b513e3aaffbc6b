#include "stepgraph/collectives/trial.h"

#include <algorithm>
#include <sstream>

#include <ATen/ATen.h>
#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>

#include "stepgraph/collectives/watchdog/waiting.h"
#include "stepgraph/support/cuda.h"

namespace stepgraph {
namespace {

using enum OperationKind;

// One rank's tensors for a trial, and what its output has to become.
class Exercise {
 public:
  Exercise(Communicator& group, const Trial& trial)
      : group_(group), kind_(trial.kind), type_(trial.type), root_(group.size() - 1) {
    const int64_t each = trial.bytes / static_cast<int64_t>(c10::elementSize(type_)) / ranks();
    elements_ = kind_ == barrier ? 0 : std::max<int64_t>(each, 1) * ranks();
    input_ = values_of(group.rank()).to(type_);
    expected_ = expected().to(type_);
    output_ = at::empty_like(expected_);
    reset();
  }

  int64_t elements() const { return elements_; }

  void reset() const {
    if (is_in_place(kind_)) {
      output_.copy_(input_);
    } else {
      output_.fill_(unwritten);
    }
  }

  int64_t count_wrong() const { return output_.ne(expected_).sum().item<int64_t>(); }

  Work issue() const {
    if (kind_ == barrier) return group_.barrier();
    if (kind_ == send) {
      return group_.run(Coalesced().send(input_, neighbour(1)).receive(output_, neighbour(-1)));
    }
    const at::Tensor input = is_in_place(kind_) ? at::Tensor() : input_;
    return group_.run(Coalesced({.transfers = {{kind_, output_, input, Reduction::sum, root_}}}));
  }

 private:
  static constexpr int unwritten = 99;

  int ranks() const { return group_.size(); }
  int neighbour(int step) const { return (group_.rank() + ranks() + step) % ranks(); }

  // Whole numbers whose sum over the ranks stays exact in every type. They differ between ranks,
  // and do not repeat from part to part.
  at::Tensor values_of(int rank) const {
    const int64_t count = kind_ == all_gather ? elements_ / ranks() : elements_;
    const at::Tensor places = at::arange(count, at::dtype(at::kLong).device(group_.device()));
    constexpr int64_t prime = 65521;
    constexpr int largest_sum = 96;
    const at::Tensor noise = (places.remainder(prime) + 37 * rank + 11).square().remainder(prime);
    if (ranks() > largest_sum) return noise.remainder(ranks()).eq(0).to(at::kLong);
    return noise.remainder(largest_sum / ranks() + 1);
  }

  at::Tensor own_part(const at::Tensor& whole) const { return whole.chunk(ranks())[group_.rank()]; }

  at::Tensor expected() const {
    if (kind_ == send) return values_of(neighbour(-1));
    if (kind_ == broadcast) return values_of(root_);
    if (kind_ == barrier || (kind_ == reduce && group_.rank() != root_)) return input_;
    std::vector<at::Tensor> parts;
    for (int rank = 0; rank < ranks(); ++rank) {
      const at::Tensor values = values_of(rank);
      if (reduces(kind_) && rank > 0) {
        parts[0].add_(values);
      } else {
        parts.push_back(kind_ == all_to_all ? own_part(values).clone() : values);
      }
    }
    return kind_ == reduce_scatter ? own_part(parts[0]) : at::cat(parts);
  }

  Communicator& group_;
  OperationKind kind_;
  at::ScalarType type_;
  int root_;
  int64_t elements_ = 0;
  at::Tensor input_;
  at::Tensor output_;
  at::Tensor expected_;
};

CudaGraphExec capture(const Exercise& exercise, int times, c10::DeviceIndex gpu) {
  const CudaStream stream = make_stream();
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromExternal(stream.get(), gpu));
  const CudaGraph graph = capture_repeats([&](cudaStream_t) { exercise.issue().wait(); }, times,
                                          stream.get(), "capturing a collective");
  cudaGraphExec_t executable = nullptr;
  check_cuda(cudaGraphInstantiateWithFlags(&executable, graph.get(),
                                           cudaGraphInstantiateFlagUseNodePriority),
             "instantiating a graph");
  return CudaGraphExec(executable);
}

// Returns how long the collective took, run `times` in a row.
Duration run_times(Communicator& group, const Exercise& exercise, int times, bool captured) {
  CudaGraphExec graph;
  if (captured) {
    graph = capture(exercise, times, group.device().index());
    check_cuda(cudaGraphUpload(graph.get(), c10::cuda::getCurrentCUDAStream()),
               "uploading a graph");
  }
  exercise.reset();
  group.barrier().synchronize();
  const Clock::time_point start = Clock::now();
  Work last;
  if (captured) {
    const auto stream = c10::cuda::getCurrentCUDAStream();
    check_cuda(cudaGraphLaunch(graph.get(), stream), "launching a graph");
    last = group.watch(stream);
  } else {
    for (int i = 0; i < times; ++i) last = exercise.issue();
  }
  last.synchronize();
  return Clock::now() - start;
}

}  // namespace

TrialResult run_trial(Communicator& communicator, const Trial& trial, bool captured) {
  const c10::DeviceGuard on_device(communicator.device());
  const Exercise exercise(communicator, trial);
  if (captured) exercise.issue().synchronize();  // NCCL connects on first use
  run_times(communicator, exercise, 1, captured);
  const int64_t wrong = exercise.count_wrong();
  const Duration time = run_times(communicator, exercise, trial.iterations, captured);

  TrialResult result{exercise.elements(),
                     exercise.elements() * static_cast<int64_t>(c10::elementSize(trial.type))};
  for (const std::string& text : communicator.exchange(fmt::format("{} {}", wrong, time.count()))) {
    int64_t their_wrong = 0;
    double their_time = 0;
    std::istringstream(text) >> their_wrong >> their_time;
    result.wrong += their_wrong;
    result.microseconds = std::max(result.microseconds, their_time / trial.iterations);
  }
  result.algorithm_bandwidth = static_cast<double>(result.bytes) / result.microseconds / 1e3;
  result.bus_bandwidth = result.algorithm_bandwidth * bus_factor(trial.kind, communicator.size());
  return result;
}

}  // namespace stepgraph
