#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stepgraph/collectives/trial.h"
#include "stepgraph/trainer/cli/common/commands.h"
#include "stepgraph/trainer/cli/common/progress.h"

namespace stepgraph::cli {
namespace {

// In the order of trial_type_names.
constexpr std::array trial_types{at::kFloat, at::kBFloat16, at::kHalf, at::kDouble,
                                 at::kChar,  at::kByte,     at::kInt,  at::kLong};
static_assert(trial_types.size() == trial_type_names.size());

constexpr std::string_view row = "{:<15}{:>9}{:>12}{:>12}";
constexpr std::string_view figures = "{:>13}{:>9}{:>9}{:>7}";

size_t index_of(const auto& items, const auto& item) {
  return std::ranges::find(items, item) - items.begin();
}

std::vector<Trial> trials_of(const TrialRequest& request, int ranks, bool on_gpu) {
  // The CPU's collectives go through the store, and are slow.
  const int64_t least =
      request.min_bytes.value_or(std::min<int64_t>(1024, request.max_bytes.value_or(1024)));
  const int64_t most =
      request.max_bytes.value_or(std::max<int64_t>(least, on_gpu ? 32 << 20 : 1 << 20));
  const int iterations = request.iterations.value_or(on_gpu ? 20 : 5);
  std::vector<Trial> trials;
  for (const std::string& operation : request.operations) {
    const auto kind = static_cast<OperationKind>(index_of(operation_names, operation));
    if (kind == OperationKind::barrier) trials.push_back({.kind = kind, .iterations = iterations});
    if (kind == OperationKind::barrier || (kind == OperationKind::send && ranks == 1)) continue;
    for (const std::string& type : request.types) {
      for (int64_t bytes = least; bytes <= most; bytes *= request.factor.value_or(32)) {
        trials.push_back(
            {kind, trial_types.at(index_of(trial_type_names, type)), bytes, iterations});
      }
    }
  }
  return trials;
}

std::string heading(const std::vector<std::string>& modes) {
  std::string upper = fmt::format(row, "", "", "", "");
  std::string lower = fmt::format(row, "operation", "type", "bytes", "elements");
  for (const std::string& mode : modes) {
    upper += fmt::format(figures, mode, "algbw", "busbw", "");
    lower += fmt::format(figures, "us", "GB/s", "GB/s", "wrong");
  }
  return upper.substr(0, upper.find_last_not_of(' ') + 1) + "\n" + lower + "\n";
}

}  // namespace

int collectives_command(const Context& context) {
  const Console& console = context.console;
  const TrialRequest& request = context.request.trials;
  const CommunicatorOptions options{.device = context.options.device,
                                    .timeout = std::chrono::seconds(*request.timeout_s)};
  const auto communicator = Communicator::from_environment(options);
  const bool on_gpu = communicator->device().is_cuda();
  std::vector<std::string> modes{"eager"};
  if (on_gpu) modes.emplace_back("captured");
  if (context.ranks == 1) console.note("One rank moves no data. Pass --ranks N, or use torchrun.");
  console.print(fmt::format("Collectives on {}\n", context.place()) + heading(modes));

  Json object = context.place_object();
  object["results"] = Json::array();
  int64_t wrong = 0;
  for (const Trial& trial : trials_of(request, context.ranks, on_gpu)) {
    const std::string_view type = trial_type_names.at(index_of(trial_types, trial.type));
    std::string line;
    for (const std::string& mode : modes) {
      const TrialResult result = run_trial(*communicator, trial, mode != modes[0]);
      if (line.empty()) {
        line = fmt::format(row, name_of(trial.kind), result.bytes > 0 ? type : "-", result.bytes,
                           result.elements);
      }
      line += fmt::format(figures, fmt::format("{:.1f}", result.microseconds),
                          fmt::format("{:.2f}", result.algorithm_bandwidth),
                          fmt::format("{:.2f}", result.bus_bandwidth), result.wrong);
      wrong += result.wrong;
      object["results"].push_back({{"operation", name_of(trial.kind)},
                                   {"type", type},
                                   {"mode", mode},
                                   {"bytes", result.bytes},
                                   {"elements", result.elements},
                                   {"us", result.microseconds},
                                   {"algbw_gbps", result.algorithm_bandwidth},
                                   {"busbw_gbps", result.bus_bandwidth},
                                   {"wrong", result.wrong}});
    }
    console.print(line + "\n");
  }
  communicator->close();

  object["passed"] = wrong == 0;
  if (wrong == 0) {
    console.print("All values are right.\n");
  } else {
    const std::string message = fmt::format(
        "The collectives gave {}. Run again with NCCL_DEBUG=INFO, and check the GPUs and their "
        "links.",
        counted(wrong, "wrong value"));
    console.note("error: " + message);
    object["error"] = message;
  }
  console.answer(object);
  return wrong == 0 ? done : failed;
}

}  // namespace stepgraph::cli
