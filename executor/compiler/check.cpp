#include "stepgraph/executor/compiler/check.h"

#include <algorithm>
#include <cmath>
#include <map>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/executor/common/ranks.h"
#include "stepgraph/executor/compiler/agreement.h"
#include "stepgraph/executor/compiler/step_runs.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/graphs/tensors/host_copies.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/median.h"

namespace stepgraph {
namespace {

using namespace state;

constexpr std::array kind_names{"outputs", "state", "gradients", "moments", "updates"};
constexpr int most_trials = 8;
constexpr double noise_margin = 3;
constexpr int64_t least_with_a_direction = 32;  // elements
constexpr double negligible = 1e-3;             // an output that is smaller counts as this large
constexpr size_t most_nudged_bytes = size_t{1} << 30;

// Two copies of the state would add half to eager's peak, so only small ones stay on the GPU.
c10::Device place_for_copies(const Program& recorded, c10::Device device) {
  constexpr int64_t small = int64_t{8} << 20;
  return bytes_of(recorded, Buffer::Role::outside) > small ? c10::Device(at::kCPU) : device;
}

// Hands the call nudged copies of those arguments that it only reads and that `lasts` names.
void nudge_arguments(Call& call, const std::function<bool(const at::Tensor&)>& lasts, double share,
                     int trial) {
  if (call.is_bookkeeping() || call.only_allocates() || call.is_collective()) return;
  const auto changed = [&](const at::Tensor& tensor) {
    const bool takes = tensor.defined() && tensor.has_storage() && tensor.is_floating_point() &&
                       tensor.element_size() > 1 && tensor.numel() > 0 &&
                       tensor.nbytes() <= most_nudged_bytes && lasts(tensor);
    return takes ? nudged(tensor, share, trial) : tensor;
  };
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    if (call.writes(i) || call.schema().arguments()[i].alias_info() != nullptr) continue;
    if (const c10::IValue& value = call.arguments()[i]; value.isTensor()) {
      call.replace_argument(i, changed(value.toTensor()));
    } else if (value.isTensorList()) {
      call.replace_argument(i, mapped(value.toTensorVector(), changed));
    }
  }
}

}  // namespace

Checker::Checker(StepContext& context, Variant& variant, const std::vector<at::Tensor>& inputs)
    : context_(context),
      variant_(variant),
      rounding_(rounding_of(variant.recorded.program, context.device)),
      items_(state_of(context, variant)),
      state_count_(items_.size()),
      copies_on_(place_for_copies(variant.recorded.program, context.device)) {
  const OnCompileStream on_compile_stream(context.device);
  inputs_ = copy_of({inputs}).tensors;  // a replay overwrites the variant's own
  gates_ = context.gates.clone();
  original_ = copy_of(live_state());
  const auto add = [&](int buffer, std::string name) {
    items_.push_back(
        {.kind = variant.from_backward.contains(buffer) ? Kind::gradients : Kind::outputs,
         .name = std::move(name),
         .is_compared = !variant.uncompared.contains(buffer)});
  };
  const std::vector<View>& outputs = variant.recorded.program.outputs;
  for (size_t i = 0; i < outputs.size(); ++i) add(outputs[i].buffer, fmt::format("output {}", i));
  for (const int i : variant.bindings.written_inputs) add(i, fmt::format("input {}", i));
}

void Checker::allow_for_fp8() {
  rounding_ = fp8_rounding;
  trials_ = 0;
}

Checker::Outcome Checker::live_state() const {
  Outcome now{.generators = mapped(variant_.bindings.generators, GeneratorState::of)};
  for (size_t i = 0; i < state_count_; ++i) now.tensors.push_back(items_[i].tensor);
  return now;
}

Checker::Outcome Checker::copy_of(Outcome outcome) const {
  for (at::Tensor& tensor : outcome.tensors) tensor = snapshot_on(copies_on_, tensor);
  return outcome;
}

void Checker::set_state(const Outcome& outcome) const {
  for (size_t i = 0; i < state_count_; ++i) copy_into(items_[i].tensor, outcome.tensors[i]);
  for (const GeneratorState& generator : outcome.generators) generator.restore();
}

void Checker::with_outcome(const Run& run, const std::function<void(const Outcome&)>& use) const {
  const OnCompileStream on_compile_stream(context_.device);
  const auto put_back = [&] {
    set_state(original_);
    context_.gates.copy_(gates_);
    variant_.copies.forget();
  };
  try {
    if (start_) set_state(*start_);
    std::vector<at::Tensor> inputs(inputs_.size());
    for (size_t i = 0; i < inputs.size(); ++i)
      inputs[i] = at::empty_like(variant_.inputs[i]).copy_(inputs_[i]);
    const std::vector<at::Tensor> outputs = run(inputs);
    Outcome outcome = live_state();
    for (const at::Tensor& output : outputs) outcome.tensors.push_back(output.to(context_.device));
    for (const int i : variant_.bindings.written_inputs) outcome.tensors.push_back(inputs[i]);
    use(outcome);
  } catch (...) {
    put_back();
    throw;
  }
  put_back();
}

Checker::Run Checker::eager(std::optional<int> trial) const {
  return [this, trial](const std::vector<at::Tensor>& inputs) {
    const auto lasts = [&](const at::Tensor& tensor) {
      return variant_.outside.touches(tensor) ||
             std::ranges::any_of(inputs, [&](const auto& one) { return one.is_alias_of(tensor); });
    };
    std::optional<WidePartialSums> wide_sums;
    if (trial && *trial % 2 == 0) wide_sums.emplace();
    std::optional<StepRuns> runs(std::in_place, context_, variant_);
    std::vector<at::Tensor> outputs = runs->run(inputs, StepRuns::Mode::reference, [&](Call& call) {
      if (trial) nudge_arguments(call, lasts, rounding_.nudge, *trial);
    });
    const auto drawn = mapped(variant_.bindings.generators, GeneratorState::of);
    runs.reset();  // which puts the generators back
    for (const GeneratorState& generator : drawn) generator.restore();
    const auto fits = [](const at::Tensor& output, const View& view) {
      return output.sizes() == view.sizes;
    };
    if (!std::ranges::equal(outputs, variant_.recorded.program.outputs, fits)) {
      throw CompileError(
          "The step's outputs have other shapes than when it was compiled. Compile it again.");
    }
    return outputs;
  };
}

void Checker::run_eagerly() {
  if (expected_) return;
  with_outcome(eager(std::nullopt), [&](const Outcome& outcome) { expected_ = copy_of(outcome); });
  noise_.whole = noise_.along = std::vector<double>(items_.size());
  trials_ = 0;
}

void Checker::replay() {
  const auto run = [&](const std::vector<at::Tensor>& inputs) {
    std::vector<at::Tensor> outputs = make_outputs(variant_.plan.program, context_.device);
    variant_.copies.forget();
    variant_.copies.before_replay();
    launch_aside(variant_, inputs, outputs);
    await_launches(context_, variant_, "the comparison with eager");
    return outputs;
  };
  with_outcome(run, [&](const Outcome& outcome) {
    errors_ = distances(outcome);
    same_draws_ = std::ranges::all_of(expected_->generators, &GeneratorState::is_current);
  });
}

Distances Checker::distances(const Outcome& actual) const {
  const std::vector<at::Tensor>& expected = expected_->tensors;
  std::vector<Pair> pairs(items_.size());
  for (size_t i = 0; i < items_.size(); ++i) {
    Pair& pair = pairs[i] = {actual.tensors[i], expected[i]};
    if (items_[i].kind == Kind::updates) pair.start = (start_ ? *start_ : original_).tensors[i];
    if (const std::optional<size_t> moment = items_[i].moment) {
      pair.actual_moment = actual.tensors[*moment];
      pair.expected_moment = expected[*moment];
      pair.shrink = items_[i].shrink;
    }
  }
  return distances_of(pairs);
}

// Each tensor is held to its own bound. Some gradients are nothing but rounding, so the size and
// the noise of a gradient, a moment or an update each have the median of their kind added.
//
// Flipped ReLUs can move a gradient far, but hardly along itself, as a wrong factor does. So that
// part of the error has a bound of its own, which is much closer.
std::vector<Comparison> Checker::comparisons() const {
  std::map<Kind, std::vector<size_t>> kinds;
  for (size_t i = 0; i < items_.size(); ++i) {
    if (items_[i].is_compared) kinds[items_[i].kind].push_back(i);
  }

  std::vector<Comparison> all{{"random draws", same_draws_ ? 0.0 : 1.0, 0, "generator", 1}};
  for (const auto& [kind, members] : kinds) {
    const bool is_forward = kind <= Kind::state;
    const auto median_of = [&, &members = members](const std::vector<double>& values) {
      return median(mapped(members, [&](size_t i) { return values[i]; }));
    };
    const double least_size = is_forward ? negligible : median_of(errors_.sizes);
    const double least_noise = is_forward ? 0 : median_of(noise_.whole);
    const double least_along = is_forward ? 0 : median_of(noise_.along);
    std::vector<Comparison> each;
    for (const size_t i : members) {
      const double size = std::max(std::hypot(errors_.sizes[i], least_size), 1e-30);
      const auto add = [&](double error, double allowed) {
        const double bound = (is_forward ? rounding_.forward : rounding_.backward) + allowed / size;
        each.push_back({kind_names.at(static_cast<size_t>(kind)), error / size, bound,
                        items_[i].name, errors_.whole[i] / size});
      };
      const double whole = errors_.whole[i];
      add(whole, noise_margin * std::hypot(noise_.whole[i], least_noise));
      if (expected_->tensors[i].numel() < least_with_a_direction || std::isinf(whole)) continue;
      const double along = errors_.along[i];
      const double across = std::sqrt(std::max(whole * whole - along * along, 0.0));
      add(along, 2 * std::max(noise_.along[i], least_along) + across / 2);
    }
    all.push_back(std::ranges::max(each, {}, &Comparison::share_of_bound));
  }
  return all;
}

std::optional<Comparison> Checker::failure() const {
  std::vector<Comparison> all = worst_of_ranks(comparisons(), variant_.collectives.shared());
  const auto failed = std::ranges::find_if_not(all, &Comparison::passed);
  if (failed == all.end()) return std::nullopt;
  failed->step = 1;
  return *failed;
}

std::optional<Comparison> Checker::failure_beyond_rounding() {
  std::optional<Comparison> found = failure();
  for (; found && trials_ < most_trials; found = failure()) {
    with_outcome(eager(trials_++), [&](const Outcome& outcome) {
      const Distances trial = distances(outcome);
      std::ranges::transform(noise_.whole, trial.whole, noise_.whole.begin(), std::ranges::max);
      std::ranges::transform(noise_.along, trial.along, noise_.along.begin(), std::ranges::max);
    });
  }
  return found;
}

void Checker::advance() {
  start_ = std::exchange(expected_, std::nullopt);
}

VerifyReport verify_variant(StepContext& context, Variant& variant,
                            const std::vector<at::Tensor>& inputs, int64_t steps) {
  withdraw_excuses();
  Checker checker(context, variant, inputs);
  if (context.options.passes.fp8) checker.allow_for_fp8();
  VerifyReport report;
  for (; report.steps < steps && !report.failure; checker.advance()) {
    checker.run_eagerly();
    checker.replay();
    const std::optional<Comparison> failure = checker.failure_beyond_rounding();
    report.add_step(failure ? std::vector{*failure} : checker.comparisons());
  }
  return report;
}

void check_recording(StepContext& context, Variant& variant) {
  const OnCompileStream on_compile_stream(context.device);
  check_repeats(variant.recorded, StepRuns(context, variant).record());
}

}  // namespace stepgraph
