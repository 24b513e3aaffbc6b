#include "stepgraph/executor/compiler/trial.h"

#include <algorithm>
#include <set>

#include "stepgraph/executor/common/ranks.h"
#include "stepgraph/executor/compiler/state.h"
#include "stepgraph/executor/compiler/step_runs.h"
#include "stepgraph/graphs/plan/timeline.h"
#include "stepgraph/graphs/program/loop_ops.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/median.h"
#include "stepgraph/support/stopwatch.h"

namespace stepgraph {
namespace {

constexpr int most_replays = 250;  // in a burst
constexpr double burst_seconds = 0.03;
constexpr int bursts = 5;

// The storages that a call reads without writing them.
std::set<const void*> storages_read(const Recording& recorded) {
  std::set<const void*> read;
  for (const Node& node : recorded.program.nodes) {
    for (const auto [buffer, writes] : accesses(node)) {
      if (!writes && recorded.storages[buffer]) read.insert(recorded.storages[buffer].data());
    }
  }
  return read;
}

// An assertion, or an index that is made of floating-point numbers.
bool may_fail_later(const Node& node) {
  if (node.effect == Effect::other) return true;
  if (node.op != "aten::_to_copy" && node.op != "aten::copy_") return false;
  const bool in_place = node.op == "aten::copy_";
  const View* from = node.arguments[in_place ? 1 : 0].get<View>();
  const std::optional<View> to = in_place ? own_calls::view_at(node, 0) : node.results[0];
  return from != nullptr && to && loops::is_floating(from->dtype) &&
         loops::widened(to->dtype) == DType::i64;
}

}  // namespace

TrialRuns::TrialRuns(StepContext& context, Variant& variant,
                     std::vector<std::shared_ptr<Communicator>> communicators, const Build& build)
    : context_(context),
      variant_(variant),
      communicators_(std::move(communicators)),
      build_(build),
      generator_states_(state::states_of(variant.bindings.generators)),
      takes_one_step_(
          largest_of_ranks(
              std::ranges::any_of(variant.recorded.program.nodes, may_fail_later) ? 1 : 0,
              communicators_) > 0) {
  // An integer that the step moves on may be an index, which many replays would take out of range.
  const std::set<const void*> read = storages_read(variant.recorded);
  const auto save = [&](const at::Tensor& tensor, bool may_count) {
    saved_.push_back({tensor, tensor.clone(), may_count && !tensor.is_floating_point()});
  };
  for (const state::Item& item : state::state_of(context, variant)) {
    save(item.tensor, read.contains(item.tensor.storage().data()));
  }
  save(context.gates, false);
  for (const at::Tensor& input : variant.inputs) inputs_.push_back(input.clone());
  for (const int i : variant.bindings.written_inputs) {
    save(inputs_[i], true);
    save(variant.inputs[i], false);
  }
}

double TrialRuns::time_replay(BuildSettings settings) const {
  settings.timeline = false;
  std::vector<double> times(takes_one_step_ ? 3 * bursts : bursts);
  with_runner(std::move(settings), [&] {
    replay(1);
    const double guess = largest_of_ranks(replay(1), communicators_);
    const auto count = static_cast<int>(std::clamp<double>(burst_seconds / guess, 1, most_replays));
    for (double& time : times) time = replay(takes_one_step_ ? 1 : count);
  });
  return 1e6 * largest_of_ranks(median(times), communicators_);
}

std::vector<double> TrialRuns::time_calls(BuildSettings settings) const {
  settings.timeline = true;
  std::vector<std::vector<double>> samples;
  with_runner(std::move(settings), [&] {
    samples.resize(variant_.plan.program.nodes.size());
    for (int burst = 0; burst < bursts; ++burst) {
      replay(1);
      const at::Tensor readings = variant_.bindings.clock.cpu();
      const Timeline timeline = make_timeline(
          variant_.plan, std::span(readings.const_data_ptr<int64_t>(), readings.numel()),
          context_.device.is_cpu());
      for (size_t node = 0; node < samples.size(); ++node) {
        samples[node].push_back(
            std::max(timeline.calls[node].time.length() - timeline.reading_us, 0.0));
      }
    }
  });
  return mapped(samples, median);
}

void TrialRuns::with_runner(BuildSettings settings, const std::function<void()>& use) const {
  settings.slots = most_replays + 1;
  Arena arena = context_.arena;  // what a trial adds to it ends with the trial
  const auto put_back = [&] {
    restore();
    variant_.runner.reset();
  };
  build_(settings, arena);
  const OnCompileStream on_compile_stream(context_.device);
  try {
    use();
  } catch (...) {
    put_back();
    throw;
  }
  put_back();
}

void TrialRuns::restore() const {
  for (const Saved& saved : saved_) saved.tensor.copy_(saved.before);
  state::set_states(variant_.bindings.generators, generator_states_);
}

double TrialRuns::replay(int count) const {
  restore();
  variant_.copies.before_replay();
  if (context_.device.is_cuda()) c10::cuda::getCurrentCUDAStream().synchronize();
  const std::vector<at::Tensor> outputs = make_outputs(variant_.plan.program, context_.device);
  const Stopwatch watch;
  for (int i = 0; i < count; ++i) {
    for (const Saved& saved : saved_) {
      if (saved.is_counter && i > 0) saved.tensor.copy_(saved.before);
    }
    state::launch_aside(variant_, inputs_, outputs);
  }
  state::await_launches(context_, variant_, "a trial of the measured topology");
  return watch.seconds() / count;
}

}  // namespace stepgraph
