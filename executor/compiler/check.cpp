#include "stepgraph/executor/compiler/check.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <span>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/executor/compiler/agreement.h"
#include "stepgraph/executor/compiler/state.h"
#include "stepgraph/executor/compiler/step_runs.h"
#include "stepgraph/graphs/passes/own_calls.h"
#include "stepgraph/graphs/torch/bridge.h"
#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

using namespace state;

constexpr std::array kind_names{"outputs", "state", "gradients", "moments", "updates"};

// The state, then what a run returned and the inputs that it wrote.
struct Outcome {
  std::vector<at::Tensor> tensors;
  std::vector<at::Tensor> generators;
};

// Sums of squares. Equal infinities, and two NaNs, do not differ.
struct Distance {
  double difference = 0;
  double size = 0;
};

Distance distance(const at::Tensor& actual, const at::Tensor& expected, const at::Tensor& origin) {
  const auto real = [](const at::Tensor& tensor) {
    const at::Tensor numbers = tensor.is_complex() ? at::view_as_real(tensor) : tensor;
    return numbers.is_floating_point() && numbers.element_size() <= 4 ? numbers.to(at::kFloat)
                                                                      : numbers.to(at::kDouble);
  };
  const auto squares = [](const at::Tensor& tensor) {
    return std::pow(tensor.norm().item<double>(), 2);
  };
  const at::Tensor a = real(actual);
  const at::Tensor b = real(expected);
  const double difference = squares((a - b).masked_fill_(a.eq(b) | (a.isnan() & b.isnan()), 0));
  return {std::isnan(difference) ? std::numeric_limits<double>::infinity() : difference,
          squares((origin.defined() ? b - real(origin) : b).nan_to_num(0, 0, 0))};
}

// Moves each value by about as much as another order of additions would.
void nudge(const at::Tensor& tensor) {
  static const std::map<at::ScalarType, double> shares{{at::kDouble, 0x1p-49},
                                                       {at::kFloat, 0x1p-20},
                                                       {at::kHalf, 0x1.8p-11},
                                                       {at::kBFloat16, 0x1.8p-9}};
  const auto share = shares.find(tensor.scalar_type());
  if (share != shares.end()) tensor.add_(tensor.abs().nan_to_num_(0, 0), share->second);
}

class Checker {
 public:
  Checker(StepContext& context, Variant& variant, std::vector<at::Tensor> inputs,
          double least_bound)
      : context_(context),
        variant_(variant),
        inputs_(std::move(inputs)),
        least_bound_(least_bound),
        items_(state_of(context, variant)),
        state_count_(items_.size()),
        gates_(context.gates.clone()),
        original_(outcome({}, {})) {
    for (size_t i = 0; i < variant.recorded.program.outputs.size(); ++i) {
      items_.push_back({Kind::outputs, fmt::format("output {}", i)});
    }
    for (const int i : variant.written_inputs)
      items_.push_back({Kind::outputs, fmt::format("input {}", i)});
    for (const Node& node : variant.recorded.program.nodes) note_precision(node);
  }

  VerifyReport run(int64_t steps) {
    VerifyReport report;
    try {
      Outcome start = original_;
      while (report.steps < steps && !report.failure) {
        Outcome expected = eager(start);
        std::vector<Comparison> comparisons = compare(replay(start), expected, start);
        if (any_rank(!std::ranges::all_of(comparisons, &Comparison::passed),
                     variant_.collectives.shared())) {
          allow_for_noise(comparisons, compare(eager(start, true), expected, start));
        }
        report.add_step(std::move(comparisons));
        start = std::move(expected);
      }
    } catch (...) {
      finish();
      throw;
    }
    finish();
    return report;
  }

 private:
  void note_precision(const Node& node) {
    const bool multiplies = node.op.find("mm") != std::string::npos;
    const bool convolves = node.op.find("conv") != std::string::npos;
    coarse_ = coarse_ || (multiplies && node.math.tf32_matmul && context_.device.is_cuda()) ||
              (convolves && node.math.tf32_convolution) ||
              (node.op == own_calls::AllReduce::op &&
               *node.arguments[own_calls::AllReduce::bf16].get<bool>());
    for_each_view(node.arguments, [&](const View& view) {
      coarse_ = coarse_ || c10::isReducedFloatingType(to_scalar_type(view.dtype));
    });
    kinks_ = kinks_ || node.op.starts_with("aten::relu") || node.op.starts_with("aten::max_pool");
  }

  double bound_of(Kind kind) const {
    constexpr double forward = 1e-5;
    constexpr double coarse_forward = 0x1p-7;
    constexpr double backward = 1e-4;
    constexpr double coarse_backward = 2e-2;
    constexpr double amplified =
        10;  // Adam turns a gradient near 0 into a full step of either sign
    if (kind <= Kind::state) return std::max(least_bound_, coarse_ ? coarse_forward : forward);
    const double bound = std::max(least_bound_, coarse_ || kinks_ ? coarse_backward : backward);
    return kind == Kind::updates ? amplified * bound : bound;
  }

  Outcome outcome(const std::vector<at::Tensor>& outputs,
                  const std::vector<at::Tensor>& inputs) const {
    Outcome now;
    for (size_t i = 0; i < state_count_; ++i) now.tensors.push_back(items_[i].tensor.clone());
    for (const at::Tensor& output : outputs) now.tensors.push_back(output.clone());
    for (const int i : variant_.written_inputs) {
      if (!inputs.empty()) now.tensors.push_back(inputs[i]);
    }
    now.generators = states_of(variant_.generators);
    return now;
  }

  // Returns fresh inputs.
  std::vector<at::Tensor> go_back_to(const Outcome& start) const {
    for (size_t i = 0; i < state_count_; ++i) items_[i].tensor.copy_(start.tensors[i]);
    set_states(variant_.generators, start.generators);
    std::vector<at::Tensor> inputs(inputs_.size());
    for (size_t i = 0; i < inputs.size(); ++i)
      inputs[i] = at::empty_like(variant_.inputs[i]).copy_(inputs_[i]);
    return inputs;
  }

  void finish() const {
    go_back_to(original_);
    context_.gates.copy_(gates_);
  }

  Outcome eager(const Outcome& start, bool nudged = false) const {
    const std::vector<at::Tensor> inputs = go_back_to(start);
    if (nudged) {
      std::ranges::for_each(inputs, nudge);
      for (const Item& item : std::span(items_).first(state_count_)) {
        if (item.kind == Kind::updates || item.kind == Kind::state) nudge(item.tensor);
      }
    }
    StepRuns runs(context_, variant_);
    const std::vector<at::Tensor> outputs = runs.run(inputs);
    const std::vector<View>& views = variant_.recorded.program.outputs;
    const auto fits = [](const at::Tensor& output, const View& view) {
      return output.sizes() == view.sizes;
    };
    if (!std::ranges::equal(outputs, views, fits)) {
      throw CompileError(
          "The step's outputs have other shapes than when it was compiled. Compile it again.");
    }
    return outcome(outputs, inputs);
  }

  Outcome replay(const Outcome& start) const {
    const std::vector<at::Tensor> inputs = go_back_to(start);
    const std::vector<at::Tensor> outputs = make_outputs(variant_.plan.program, context_.device);
    const AsIsParts parts(&variant_.parts);
    variant_.copies.forget();
    variant_.copies.before_replay();
    variant_.collectives.before_launch(nullptr);
    variant_.runner->run(inputs, outputs);
    if (context_.device.is_cuda()) c10::cuda::getCurrentCUDAStream().synchronize();
    variant_.collectives.check();
    return outcome(outputs, inputs);
  }

  // Outputs count one by one. The tensors of any other kind count together, since some are nothing
  // but rounding noise.
  std::vector<Comparison> compare(const Outcome& actual, const Outcome& expected,
                                  const Outcome& start) const {
    constexpr double negligible = 1e-6;  // the square of the size below which an output counts as 0
    std::map<Kind, Comparison> comparisons;
    std::map<Kind, Distance> totals;
    std::map<Kind, double> largest;
    for (size_t i = 0; i < items_.size(); ++i) {
      const Kind kind = items_[i].kind;
      const auto [difference, size] =
          distance(actual.tensors[i], expected.tensors[i],
                   kind == Kind::updates ? start.tensors[i] : at::Tensor());
      const auto relative = [](double top, double bottom) {
        return top == 0 ? 0 : std::sqrt(top / bottom);
      };
      const double own =
          relative(difference, kind == Kind::outputs ? std::max(size, negligible) : size);
      Comparison& comparison =
          comparisons
              .try_emplace(kind,
                           Comparison{kind_names.at(static_cast<size_t>(kind)), 0, bound_of(kind)})
              .first->second;
      if (kind == Kind::outputs ? own > comparison.error : difference > largest[kind]) {
        largest[kind] = difference;
        comparison.tensor = items_[i].name;
        comparison.tensor_error = own;
      }
      totals[kind].difference += difference;
      totals[kind].size += size;
      comparison.error = kind == Kind::outputs
                             ? std::max(comparison.error, own)
                             : relative(totals[kind].difference, totals[kind].size);
    }
    const bool same_draws = std::ranges::equal(actual.generators, expected.generators,
                                               [](auto& a, auto& b) { return a.equal(b); });
    std::vector<Comparison> all{{"random draws", same_draws ? 0.0 : 1.0, 0, "generator", 1}};
    for (auto& [kind, comparison] : comparisons) all.push_back(std::move(comparison));
    return all;
  }

  // Where eager itself gives another result from nudged values, a replay cannot be held to it. Deep
  // networks with batch norm do, in 16 bits, and so do sums that cancel.
  static void allow_for_noise(std::vector<Comparison>& comparisons,
                              const std::vector<Comparison>& noise) {
    constexpr double margin = 4;
    for (size_t i = 1; i < comparisons.size(); ++i) {
      if (std::isfinite(noise[i].error)) comparisons[i].bound += margin * noise[i].error;
    }
  }

  StepContext& context_;
  Variant& variant_;
  std::vector<at::Tensor> inputs_;
  double least_bound_;
  std::vector<Item> items_;
  size_t state_count_;
  at::Tensor gates_;
  Outcome original_;
  bool coarse_ = false;
  bool kinks_ = false;
};

}  // namespace

VerifyReport verify_variant(StepContext& context, Variant& variant,
                            const std::vector<at::Tensor>& inputs, int64_t steps) {
  prepare_optimizers(context);
  const OnCompileStream on_compile_stream(context.device);
  return Checker(context, variant, inputs, 0).run(steps);
}

void check_against_eager(StepContext& context, Variant& variant) {
  constexpr double gross = 5e-2;
  const OnCompileStream on_compile_stream(context.device);
  std::vector<at::Tensor> example = variant.inputs;
  for (at::Tensor& tensor : example) tensor = tensor.clone();  // a replay overwrites its own
  const VerifyReport report = Checker(context, variant, std::move(example), gross).run(1);
  if (!report.failure) return;
  throw CompileError(
      describe(*report.failure) +
      " The step depends on something that stepgraph cannot see, such as a value read "
      "through a pointer, an operator that writes what its schema does not declare, or "
      "a tensor that as_is uses without being passed it.");
}

void check_recording(StepContext& context, Variant& variant) {
  prepare_optimizers(context);
  const OnCompileStream on_compile_stream(context.device);
  check_repeats(variant.recorded, StepRuns(context, variant).record());
}

}  // namespace stepgraph
