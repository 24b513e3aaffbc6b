// What saving and restoring have to agree on.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/executor/optim/adopted.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/trainer/job/checkpoint.h"

namespace stepgraph::checkpoint {

std::vector<std::string> optimizer_prefixes(Job& job, const AdoptedOptimizer& optimizer) {
  std::map<const c10::TensorImpl*, std::string> names;
  for (const auto& [name, tensor] : job.model().named_parameters())
    names[tensor.unsafeGetTensorImpl()] = name;
  return mapped(optimizer.parameters(), [&](const at::Tensor& parameter) {
    return fmt::format("optimizer.{}.", names.at(parameter.unsafeGetTensorImpl()));
  });
}

std::string random_state_name(int rank) {
  return fmt::format("random.{}", rank);
}

std::map<std::string, std::string> settings_of(const Job& job) {
  const StepFile& file = job.file();
  std::map<std::string, std::string> settings{
      {"seed", std::to_string(file.seed)},
      {"precision", std::string(name_of(file.precision))},
      {model_setting, layers_checksum(file)},
      {scale_setting, fmt::to_string(file.data.scale)},
      {"data.shuffle", fmt::to_string(file.data.shuffle)},
      {held_out_count_setting, std::to_string(job.dataset().rows(Split::validation))},
      {training_count_setting, std::to_string(job.dataset().rows(Split::train))},
      {"rows in a step", std::to_string(file.data.batch * job.ranks() * file.train.accumulate)}};
  if (!file.optimizer) return settings;
  using Kind = RateSchedule::Kind;
  const RateSchedule& schedule = file.optimizer->schedule;
  std::string course = "constant";
  if (schedule.kind == Kind::step) {
    course = fmt::format("times {} every {} steps", schedule.gamma, schedule.every);
  } else if (schedule.kind != Kind::constant) {
    course = fmt::format("{} to {} of the rate at step {}",
                         schedule.kind == Kind::linear ? "linear" : "cosine", schedule.final_factor,
                         schedule.steps);
  }
  const GroupSettings& defaults = file.optimizer->defaults;
  settings["optimizer.lr"] = fmt::to_string(defaults.lr);
  settings["optimizer.weight_decay"] = fmt::to_string(defaults.weight_decay);
  for (const auto& [key, numbers] : defaults.own) {
    settings["optimizer." + key] =
        numbers.size() == 1 ? fmt::to_string(numbers[0]) : fmt::to_string(numbers);
  }
  settings["optimizer.clip"] =
      file.optimizer->clip ? fmt::to_string(*file.optimizer->clip) : "none";
  settings["schedule"] = fmt::format("{}, with warmup {}", course, schedule.warmup);
  return settings;
}

}  // namespace stepgraph::checkpoint
