#include "stepgraph/executor/recovery.h"

#include <fmt/format.h>

#include "stepgraph/kernels/device/gates.cuh"

namespace stepgraph {
namespace {

device::Gates read_gates(const StepContext& context) {
  return *static_cast<const device::Gates*>(context.gates.cpu().const_data_ptr());
}

std::string unguarded(const Variant& variant) {
  if (variant.unguarded_write.empty()) return {};
  return variant.unguarded_write + " changes state that no abort can hold back";
}

std::string cut_short(int64_t step) {
  return fmt::format("step {} was cut short after some of its updates", step);
}

}  // namespace

std::string Damage::str() const {
  if (!torn.empty()) {
    return fmt::format(
        "The state is not that of a whole step, since {}. Do not save it: go back to the last "
        "checkpoint.",
        torn);
  }
  return fmt::format("The weights and the optimizers' state are whole, as they were {}.",
                     whole_steps > 0 ? fmt::format("after step {}", whole_steps) : "at the start");
}

Damage assess_queue(const StepContext& context, const LaunchQueue& queue, int64_t steps,
                    const Variant* begun) {
  if (!queue.outwait()) return {0, "the GPU has not finished the steps that were queued"};
  Damage damage{steps, begun != nullptr ? unguarded(*begun) : ""};
  const size_t sound = queue.succeeded_among(queue.launches().size());
  // Once a gate has refused, all later ones do. So the refusals belong to the last steps.
  int64_t refused = read_gates(context).refused;
  bool all_lost = true;
  for (size_t left = queue.launches().size(); left > (refused > 0 ? 0 : sound); --left) {
    const auto& [events, variant, step, staged] = queue.launches()[left - 1];
    if (damage.torn.empty()) damage.torn = unguarded(*variant);
    all_lost = all_lost && (refused > 0 || variant->gates == 0);
    if (!all_lost) continue;
    damage.whole_steps = step - 1;
    if (variant->gates == 0) continue;
    if (refused < variant->gates) damage.torn = cut_short(step);
    refused = std::max<int64_t>(refused - variant->gates, 0);
    for (const auto& [optimizer, updated] : variant->updates) optimizer->retract(updated);
  }
  return damage;
}

Damage assess_stopped_run(const StepContext& context, const Variant& variant, int64_t step,
                          int64_t gates) {
  for (const auto& optimizer : context.optimizers) optimizer->retract({});
  return {step - 1, read_gates(context).passed > gates ? cut_short(step) : unguarded(variant)};
}

}  // namespace stepgraph
