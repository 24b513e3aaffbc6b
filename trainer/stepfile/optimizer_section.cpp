#include <algorithm>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/trainer/stepfile/sections.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"

namespace stepgraph {
namespace {

using namespace types;

constexpr int64_t most_groups = 256;

Key key_of(const OptimizerKind::Setting& setting) {
  using Range = OptimizerKind::Setting::Range;
  const auto& [name, range, defaults, help, fault] = setting;
  if (range == Range::flag) return key(name, boolean(), help, defaults[0] != 0 ? "true" : "false");
  const Type one = range == Range::non_negative ? non_negative()
                   : range == Range::fraction   ? fraction()
                                                : proper_fraction();
  const int64_t count = std::ssize(defaults);
  if (count == 1) return key(name, one, help, fmt::to_string(defaults[0]));
  return key(name, list(one, count, count), help, fmt::to_string(defaults));
}

// The keys that the optimizer and its groups share, after `keys`.
std::vector<Key> with_settings(std::vector<Key> keys) {
  keys.push_back(key("lr", non_negative(), "The learning rate. Its default is PyTorch's."));
  keys.push_back(key("weight_decay", non_negative(), "Its default is PyTorch's."));
  for (const auto& [type, kind] : optimizer_kinds()) {
    for (const OptimizerKind::Setting& setting : kind.settings) {
      const auto known = std::ranges::find(keys, setting.key, &Key::name);
      (known != keys.end() ? *known : keys.emplace_back(key_of(setting))).variants.push_back(type);
    }
  }
  return keys;
}

Type group_table() {
  return table(with_settings({
      key("match", one_or_list(text(), most_groups), "Globs on the parameter's name, as '*.bias'."),
      key("min_dims", integer(0, limits::dimensions), "The fewest dimensions: 2 takes matrices."),
      key("max_dims", integer(0, limits::dimensions), "The most: 1 takes biases and norms."),
  }));
}

Type schedule_table() {
  const std::vector<std::string> decaying{"linear", "cosine"};
  return table(
      {key("type", choice({"constant", "linear", "cosine", "step"}), "How the rate moves.",
           "constant"),
       key("warmup", integer(0, limits::steps), "Steps over which the rate first rises.", "0"),
       key("steps", integer(1, limits::steps), "Where the decay ends. By default train.steps.")
           .only_for(decaying),
       key("final_lr", non_negative(), "The rate at the end. Groups fall in proportion.")
           .only_for(decaying),
       key("final_factor", fraction(), "The rate at the end, as a share of `lr`.", "0")
           .only_for(decaying),
       key("every", integer(1, limits::steps), "Steps between two drops.").only_for({"step"}),
       key("gamma", positive(), "What each drop multiplies the rate by.", "0.1")
           .only_for({"step"})},
      "type");
}

Type skip_table() {
  return table(
      {key("enabled", boolean(), "Whether to skip an update whose gradients are not finite.",
           "true"),
       key("above", positive(), "Also skip one whose gradients' norm is above this."),
       key("patience", integer(1, limits::steps), "Skips in a row at which the run stops.", "50")},
      "enabled");
}

Type loss_scale_table() {
  Type growth = number();
  growth.least = 1;
  Type backoff = positive();
  backoff.most = 1;
  return table(
      {key("initial", positive(), "What the loss is multiplied by at first.", "65536"),
       key("growth", growth, "What the scale grows by.", "2"),
       key("growth_every", integer(1, limits::steps), "Finite steps before it grows.", "2000"),
       key("backoff", backoff, "What gradients that are not finite multiply it by.", "0.5")},
      "initial");
}

std::optional<GuardOptions> read_guard(const Value& section, Precision precision) {
  const Value* skip = section.find("skip");
  const bool scales = precision == Precision::fp16;
  if (skip != nullptr && !(*skip)["enabled"].flag) {
    if (!scales) return std::nullopt;
    throw InputError(skip->where, "fp16 has to skip the updates that overflow. Remove this.");
  }
  if (skip == nullptr && !scales) return std::nullopt;
  GuardOptions guard;
  if (const Value* clip = section.find("clip")) guard.clip = clip->number;
  if (const Value* above = section["skip"].find("above")) guard.skip_above = above->number;
  if (const Value& scale = section["loss_scale"]; scales) {
    guard.loss_scaling = {scale["initial"].number, scale["growth"].number, scale["backoff"].number,
                          scale["growth_every"].integer};
  }
  return guard;
}

GroupSettings read_settings(const Value& group, const Value& optimizer) {
  const OptimizerKind& kind = optimizer_kinds().at(optimizer["type"].text);
  const auto get = [&](const std::string& name, std::vector<double> numbers) {
    const Value* own = group.find(name);
    if (const Value* given = own != nullptr ? own : optimizer.find(name)) {
      numbers[0] = given->flag ? 1 : given->number;
      std::ranges::transform(given->items, numbers.begin(), &Value::number);
    }
    return numbers;
  };
  GroupSettings settings{get("lr", {kind.default_rate})[0],
                         get("weight_decay", {kind.default_weight_decay})[0]};
  std::vector<double> all;
  for (const OptimizerKind::Setting& setting : kind.settings) {
    std::ranges::copy(settings.own[setting.key] = get(setting.key, setting.defaults),
                      std::back_inserter(all));
  }
  for (const OptimizerKind::Setting& setting : kind.settings) {
    if (const auto fault = setting.fault ? setting.fault(all.data()) : std::nullopt)
      throw InputError(group.where_of(setting.key), *fault);
  }
  return settings;
}

GroupSpec read_group(const Value& group, const Value& optimizer) {
  check_variant(group, optimizer["type"].text);
  GroupSpec spec{.match = group["match"].texts(),
                 .settings = read_settings(group, optimizer),
                 .where = group.where};
  if (const Value* dims = group.find("min_dims")) spec.min_dims = dims->integer;
  if (const Value* dims = group.find("max_dims")) spec.max_dims = dims->integer;
  if (spec.match.empty() && !spec.min_dims && !spec.max_dims) {
    throw InputError(group.where,
                     "this group does not say which parameters it takes. Add "
                     "`match`, `min_dims` or `max_dims`.");
  }
  return spec;
}

double read_final_factor(const Value& section, double lr) {
  const Value* final_lr = section.find("final_lr");
  if (final_lr == nullptr) return section["final_factor"].number;
  if (section.find("final_factor") != nullptr) {
    throw InputError(final_lr->where, "`final_factor` says the same thing. Keep one of the two.");
  }
  if (final_lr->number > lr) {
    throw InputError(
        final_lr->where,
        fmt::format("{} is above the optimizer's `lr` of {}. Lower it.", final_lr->number, lr));
  }
  return lr == 0 ? 0 : final_lr->number / lr;
}

RateSchedule read_schedule(const Value& section, double lr, int64_t train_steps) {
  const std::string& type = section["type"].text;
  check_variant(section, type);
  RateSchedule schedule;
  if (type == "linear") schedule.kind = RateSchedule::Kind::linear;
  if (type == "cosine") schedule.kind = RateSchedule::Kind::cosine;
  schedule.warmup = section["warmup"].integer;
  schedule.final_factor = read_final_factor(section, lr);
  schedule.steps = train_steps;
  if (const Value* steps = section.find("steps")) {
    schedule.steps = steps->integer;
    if (schedule.steps <= schedule.warmup) {
      throw InputError(steps->where, fmt::format("the decay would end within the {} steps of "
                                                 "`warmup`. Raise it: it counts from step 0.",
                                                 schedule.warmup));
    }
  }
  if (type == "step") {
    schedule.kind = RateSchedule::Kind::step;
    schedule.every = section["every"].integer;
    schedule.gamma = section["gamma"].number;
    if (schedule.every == 0) {
      throw InputError(section.where,
                       "a step schedule needs `every`: the steps between two drops.");
    }
  }
  return schedule;
}

}  // namespace

Type optimizer_table() {
  std::vector<std::string> kinds;
  for (const auto& [type, kind] : optimizer_kinds()) kinds.push_back(type);
  return table(
      with_settings({
          required("type", choice(kinds), fmt::format("One of {}.", fmt::join(kinds, ", "))),
          key("clip", positive(), "The most that the norm of all gradients may be."),
          key("skip", skip_table(), "Skips updates whose gradients are not finite, or too large."),
          key("loss_scale", loss_scale_table(), "For fp16: how the loss is scaled."),
          key("schedule", schedule_table(), "How the learning rate moves over the run."),
          key("groups", list(group_table(), 0, most_groups),
              "Other settings for some parameters. The first group that matches wins."),
      }),
      "type");
}

OptimizerSpec read_optimizer(const Value& section, int64_t train_steps, Precision precision) {
  OptimizerSpec spec{.kind = &optimizer_kinds().at(section["type"].text)};
  spec.defaults = read_settings(section, section);
  for (const Value& group : section["groups"].items) {
    spec.groups.push_back(read_group(group, section));
  }
  if (const Value* clip = section.find("clip")) spec.clip = clip->number;
  spec.schedule = read_schedule(section["schedule"], spec.defaults.lr, train_steps);
  spec.where = section.where;
  spec.guard = read_guard(section, precision);
  spec.patience = section["skip"]["patience"].integer;
  return spec;
}

}  // namespace stepgraph
