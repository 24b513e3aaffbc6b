// The commands that report on a step: validate, plan and verify.
#include "stepgraph/trainer/cli/common/commands.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "stepgraph/graphs/plan/plan.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/scope.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/checkpoint/follow.h"
#include "stepgraph/trainer/cli/common/progress.h"
#include "stepgraph/trainer/job/verify.h"

namespace stepgraph::cli {
namespace {

bool is_quick_on_cpu(const StepFile& file, const CheckedInput& input) {
  constexpr int64_t most_layers = 1000;
  constexpr double most_products = 1e10;  // if every weight met every input number
  double numbers = 0;
  for (const Field& field : input.dataset->layout().inputs) {
    numbers += std::accumulate(field.shape.begin(), field.shape.end(),
                               static_cast<double>(file.data.batch), std::multiplies<>());
  }
  return input.model.layers <= most_layers &&
         numbers * static_cast<double>(input.model.parameters + 1) <= most_products;
}

// Only the scheduler knows what a bucket holds and what backward does. Returns what is left open.
std::vector<std::string> check_orders(const Context& context, const CheckedInput& input) {
  if (context.file.streams.topology != Topology::custom) return {};
  bool buckets = false;
  bool backward = false;
  for (const Ordering& ordering : context.file.streams.orderings) {
    for (const std::string& name : {ordering.later, ordering.earlier}) {
      buckets = buckets || within_scope(name, own_calls::bucket_scope);
      backward = backward || name.ends_with(".backward");
    }
  }
  if (!buckets && !backward) return {};
  const std::string left =
      "Whether the orders in `after` form a cycle {}is left to `stepgraph plan{}`.";
  if (!is_quick_on_cpu(context.file, input)) {
    return {fmt::format(fmt::runtime(left), "", buckets ? " --ranks N" : "")};
  }
  Executor::from_yaml(context.request.file, context.options);
  if (!buckets) return {};
  return {fmt::format(fmt::runtime(left), "through a bucket ", " --ranks N")};
}

std::string describe_field(const Field& field) {
  return fmt::format("{} {}{}", field.name, format_shape(field.shape),
                     field.classes ? fmt::format(" of {} classes", *field.classes) : "");
}

Json plan_object(const Plan& plan) {
  const auto& [program, schedule, memory] = plan;
  Json object{{"nodes", Json::array()}, {"streams", Json::array()}, {"buckets", Json::array()}};
  for (size_t index = 0; index < program.nodes.size(); ++index) {
    const Node& node = program.nodes[index];
    object["nodes"].push_back({{"op", node.op},
                               {"parts", node.parts},
                               {"scope", node.scope},
                               {"backward", node.backward},
                               {"stream", schedule.streams[schedule.stream_of[index]].name},
                               {"waits_for", schedule.waits[index]}});
  }
  for (int index = 0; index < std::ssize(schedule.streams); ++index) {
    object["streams"].push_back({{"name", schedule.streams[index].name},
                                 {"priority", name_of(schedule.streams[index].priority)},
                                 {"nodes", std::ranges::count(schedule.stream_of, index)}});
  }
  for (const auto& [name, node, tensors, bytes] : buckets_of(program)) {
    object["buckets"].push_back(
        {{"name", name}, {"node", node}, {"tensors", tensors}, {"bytes", bytes}});
  }
  object["memory"] = {{"state_bytes", bytes_of(program, Buffer::Role::outside)},
                      {"input_bytes", bytes_of(program, Buffer::Role::input)},
                      {"temporary_bytes", memory.bytes(value_region)},
                      {"unshared_bytes", memory.unshared_bytes},
                      {"workspace_bytes", memory.bytes(workspace_region)}};
  object["candidates"] = Json::array();
  for (const auto& [name, microseconds, chosen] : schedule.trials) {
    object["candidates"].push_back({{"name", name}, {"us", microseconds}, {"chosen", chosen}});
  }
  object["notes"] = schedule.notes;
  return object;
}

Json comparison_object(const Comparison& comparison) {
  return {{"what", comparison.what},     {"error", comparison.error}, {"bound", comparison.bound},
          {"tensor", comparison.tensor}, {"step", comparison.step},   {"rank", comparison.rank}};
}

}  // namespace

std::vector<std::string> topologies_of(const StepFile& file) {
  std::vector<std::string> names;
  for (const Topology topology :
       {Topology::serial, Topology::overlap, Topology::parallel, Topology::measured}) {
    names.emplace_back(name_of(topology));
  }
  const StreamOptions& streams = file.streams;
  if (streams.topology == Topology::custom || !streams.streams.empty() ||
      !streams.orderings.empty()) {
    names.emplace_back(name_of(Topology::custom));
  }
  return names;
}

JobOptions with_topology(JobOptions options, const std::string& name) {
  options.overrides.push_back("streams.topology=" + name);
  return options;
}

CheckedInput check_input(const StepFile& file, int ranks) {
  auto [dataset, weights, notes] = checkpoint::start_of(file, load_dataset(file, ranks), ranks);
  std::ranges::copy(dataset->notes(), std::inserter(notes, notes.begin()));
  ModelSummary model = check_model(file, dataset->layout(), ranks);
  check_fit(file, model, *dataset, ranks);
  return {std::move(dataset), std::move(model), std::move(notes)};
}

int validate_command(const Context& context) {
  const CheckedInput input = check_input(context.file, context.ranks);
  const StepFile file = fitted_to(context.file, *input.dataset, context.ranks);
  const auto& [dataset, model, of_weights] = input;
  std::vector<std::string> notes = check_orders(context, input);
  notes.insert(notes.begin(), of_weights.begin(), of_weights.end());

  const std::vector<std::string> fields = mapped(dataset->layout().inputs, describe_field);
  const std::optional<Field>& target = dataset->layout().target;
  context.console.print(fmt::format(
      "{} is valid.\n"
      "  data    {} to train on, {} held out, {} in a batch\n"
      "  a row   {}{}\n"
      "  model   {}, {} ({} trainable), output {}\n"
      "  step    {}, {} topology, {}\n",
      context.request.file, counted(dataset->rows(Split::train), "row"),
      dataset->rows(Split::validation), file.data.batch, fmt::join(fields, ", "),
      target ? "; target " + describe_field(*target) : "", counted(model.layers, "layer"),
      counted(model.parameters, "parameter"), model.trainable, format_shape(model.output_shape),
      name_of(file.precision), name_of(file.streams.topology), counted(file.train.steps, "step")));
  for (const std::string& note : notes) context.console.print(note + "\n");
  context.console.answer({{"valid", true},
                          {"rows", dataset->rows(Split::train)},
                          {"validation_rows", dataset->rows(Split::validation)},
                          {"batch", file.data.batch},
                          {"layers", model.layers},
                          {"parameters", model.parameters},
                          {"trainable", model.trainable},
                          {"output_shape", model.output_shape},
                          {"precision", name_of(file.precision)},
                          {"topology", name_of(file.streams.topology)},
                          {"steps", file.train.steps},
                          {"notes", notes}});
  return done;
}

int plan_command(const Context& context) {
  const Request& request = context.request;
  const Executor executor = Executor::from_yaml(request.file, context.options);
  const Plan& plan = executor.plan();
  const std::string text = request.dot       ? to_dot(plan)
                           : request.program ? to_text(plan.program)
                                             : describe(plan);
  if (!request.json) context.console.print(text);
  Json object = context.place_object();
  object["topology"] = name_of(context.file.streams.topology);
  object.update(plan_object(plan));
  if (request.dot || request.program) object[request.dot ? "dot" : "program"] = text;
  context.console.answer(object);
  return done;
}

int verify_command(const Context& context) {
  const Request& request = context.request;
  std::vector<std::string> topologies = request.names;
  if (topologies.empty()) topologies.emplace_back(name_of(context.file.streams.topology));
  if (std::ranges::count(topologies, all_topologies_name) > 0) {
    topologies = topologies_of(context.file);
  }

  Json object = context.place_object();
  object["passed"] = true;
  for (const std::string& topology : topologies) {
    const VerifyReport report = verify(request.file, with_topology(context.options, topology),
                                       request.steps.value_or(default_verify_steps));
    std::string text = fmt::format("{}: {} in {} on {}\n", topology,
                                   report.failure ? "DIFFERS from eager" : "equals eager",
                                   counted(report.steps, "step"), context.place());
    for (const Comparison& comparison : report.worst) {
      text +=
          fmt::format("  {:<28} error {:<9.3g} bound {:<9.3g} {}\n", comparison.what,
                      comparison.error, comparison.bound, comparison.passed() ? "ok" : "FAILED");
    }
    context.console.print(text);
    object["results"].push_back({{"topology", topology},
                                 {"passed", !report.failure},
                                 {"steps", report.steps},
                                 {"checks", mapped(report.worst, comparison_object)}});
    if (report.failure) {
      const std::string message =
          fmt::format("{} To narrow it down, try --topology serial and --no-pass NAME.",
                      describe(*report.failure));
      context.console.note("error: " + message);
      object["passed"] = false;
      object["failure"] = comparison_object(*report.failure);
      object["error"] = message;
      break;
    }
  }
  context.console.answer(object);
  return object["passed"] == true ? done : failed;
}

}  // namespace stepgraph::cli
