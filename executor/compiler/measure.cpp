#include "stepgraph/executor/compiler/measure.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/executor/common/ranks.h"
#include "stepgraph/executor/compiler/state.h"
#include "stepgraph/executor/compiler/step_runs.h"
#include "stepgraph/graphs/program/loop_ops.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/median.h"
#include "stepgraph/support/stopwatch.h"

namespace stepgraph {
namespace {

constexpr int most_replays = 250;  // in a burst
constexpr double burst_seconds = 0.03;
constexpr int bursts = 5;
constexpr double worthwhile = 0.99;  // a later candidate has to win by more than noise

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

bool on_any_rank(bool holds, const Communicators& communicators) {
  return largest_of_ranks(holds ? 1 : 0, communicators) > 0;
}

// Builds a variant for a trial, replays it on the step's own state, and puts that back. All ranks
// make the same calls.
class TrialRuns {
 public:
  TrialRuns(StepContext& context, Variant& variant, const Communicators& communicators,
            const Build& build)
      : context_(context),
        variant_(variant),
        communicators_(communicators),
        build_(build),
        generators_(mapped(variant.bindings.generators, GeneratorState::of)),
        takes_one_step_(on_any_rank(
            std::ranges::any_of(variant.recorded.program.nodes, may_fail_later), communicators)) {
    // An integer that the step moves on may be an index, which many replays would take out of
    // range.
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

  // In microseconds, on the slowest rank.
  double time_replay(BuildSettings settings) const {
    settings.timeline = false;
    std::vector<double> times(takes_one_step_ ? 3 * bursts : bursts);
    with_runner(std::move(settings), [&] {
      replay(1);
      const double guess = largest_of_ranks(replay(1), communicators_);
      const auto count =
          static_cast<int>(std::clamp<double>(burst_seconds / guess, 1, most_replays));
      for (double& time : times) time = replay(takes_one_step_ ? 1 : count);
    });
    return 1e6 * largest_of_ranks(median(times), communicators_);
  }

 private:
  struct Saved {
    at::Tensor tensor;
    at::Tensor before;
    bool is_counter = false;
  };

  void with_runner(BuildSettings settings, const std::function<void()>& use) const {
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

  void restore() const {
    for (const Saved& saved : saved_) saved.tensor.copy_(saved.before);
    for (const GeneratorState& generator : generators_) generator.restore();
  }

  // From the state as it was. Returns the seconds that each took.
  double replay(int count) const {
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

  StepContext& context_;
  Variant& variant_;
  const Communicators& communicators_;
  const Build& build_;
  std::vector<at::Tensor> inputs_;
  std::vector<Saved> saved_;
  std::vector<GeneratorState> generators_;
  bool takes_one_step_;  // a later step on the same inputs might fail
};

}  // namespace

Measured measure_topology(StepContext& context, Variant& variant, const BuildSettings& given,
                          const Build& build) {
  if (const double seconds = given.streams.budget_s; std::isnan(seconds) || seconds < 0) {
    throw InputError(fmt::format("budget_s is {}. Choose 0 or more seconds.", seconds));
  }
  Communicators communicators;
  for (const auto& [id, use] : variant.uses) {
    if (use.takes_part) communicators.push_back(use.communicator);
  }
  const TrialRuns runs(context, variant, communicators, build);
  const Stopwatch watch;
  Measured best{given};
  size_t chosen = 0;
  for (const Topology topology : {Topology::parallel, Topology::serial, Topology::overlap}) {
    if (topology == Topology::overlap && communicators.empty()) break;
    BuildSettings candidate = given;
    candidate.streams.topology = topology;
    best.trials.push_back({std::string(name_of(topology)), runs.time_replay(candidate)});
    if (best.trials.size() == 1 ||
        best.trials.back().microseconds < worthwhile * best.trials[chosen].microseconds) {
      chosen = best.trials.size() - 1;
      best.settings = candidate;
    }
    if (on_any_rank(watch.seconds() >= given.streams.budget_s, communicators)) break;
  }
  best.trials[chosen].chosen = true;
  return best;
}

}  // namespace stepgraph
