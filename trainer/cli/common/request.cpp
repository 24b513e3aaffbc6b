#include "stepgraph/trainer/cli/common/request.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "stepgraph/collectives/operations/kind.h"
#include "stepgraph/graphs/plan/topology.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"

namespace stepgraph::cli {
namespace {

void check_choice(const std::string& what, const std::string& word,
                  const std::vector<std::string>& choices) {
  if (std::ranges::find(choices, word) != choices.end()) return;
  throw InputError(fmt::format("There is no {} \"{}\". {}", what, word, suggest(word, choices)));
}

template <typename T>
void add_count(CLI::App& command, const std::string& flag, std::optional<T>& count, T least,
               const std::string& help, T most = std::numeric_limits<T>::max()) {
  const auto read = [&count, flag, least, most](const std::string& text) {
    T value{};
    const char* const end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (error != std::errc() || stop != end || value < least) {
      throw InputError(
          fmt::format("{} takes a whole number, {} or more, and not \"{}\".", flag, least, text));
    }
    if (value > most) throw InputError(fmt::format("{} can be at most {}.", flag, most));
    count = value;
  };
  command.add_option_function<std::string>(flag, read, help)->type_name("N");
}

// One value each time, so that the option cannot swallow the file's name.
CLI::Option* add_repeated(CLI::App& command, const std::string& flag, const std::string& type,
                          std::vector<std::string>& values, const std::string& help) {
  return command.add_option(flag, values, help)->allow_extra_args(false)->type_name(type);
}

void add_names(CLI::App& command, const std::string& flag, std::vector<std::string>& names,
               const std::string& help) {
  add_repeated(command, flag, "NAME[,NAME]", names, help)->delimiter(',');
}

CLI::App& add_command(CLI::App& app, Request& request, Command which, const std::string& name,
                      const std::string& help) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.callback([&request, which] { request.command = which; });
  command.add_option("--device", request.device, "Without it: the GPU if there is one")
      ->type_name("cpu|cuda");
  add_count(command, "--ranks", request.ranks, 1, "How many ranks to run on this machine");
  command.add_flag("--share-gpu", request.share_gpu, "Let ranks share a GPU, to test: very slow");
  command.add_flag("--json", request.json, "Print one JSON object, and all else on standard error");
  if (which == Command::collectives) return command;
  command.add_option("FILE", request.file, "The step file")->required()->type_name("");
  add_repeated(command, "--set", "KEY=VALUE", request.overrides,
               "Change a value of the file: optimizer.lr=3e-4");
  if (which != Command::validate) {
    add_repeated(command, "--no-pass", "NAME", request.disabled_passes,
                 "Leave out a compiler pass");
  }
  return command;
}

void add_trial_options(CLI::App& command, TrialRequest& trials) {
  constexpr int64_t most_bytes = int64_t{1} << 40;
  add_names(command, "--only", trials.operations, "Only these operations, such as all_reduce");
  add_names(command, "--types", trials.types, "Without it: float32,bf16,int32");
  add_count<int64_t>(command, "--min-bytes", trials.min_bytes, 1,
                     "The first size. Without it: 1024", most_bytes);
  add_count<int64_t>(command, "--max-bytes", trials.max_bytes, 1,
                     "Without it: 32 MiB, or 1 MiB on the CPU", most_bytes);
  add_count(command, "--factor", trials.factor, 2, "From one size to the next. Without it: 32",
            1 << 20);
  add_count(command, "--iterations", trials.iterations, 1,
            "How many runs to time. Without it: 20, or 5 on the CPU", 10'000);
  add_count(command, "--timeout", trials.timeout_s, 1,
            "Seconds to wait for other ranks. Without it: 600");
}

void complete(TrialRequest& trials) {
  std::vector<std::string> operations(operation_names.begin(), operation_names.end());
  std::erase(operations, name_of(OperationKind::receive));  // `send` tries both
  const std::vector<std::string> types(trial_type_names.begin(), trial_type_names.end());
  for (const std::string& name : trials.operations) check_choice("operation", name, operations);
  for (const std::string& name : trials.types) check_choice("type", name, types);
  if (trials.operations.empty()) trials.operations = operations;
  if (!trials.timeout_s) trials.timeout_s = 600;
  if (trials.types.empty()) trials.types = {"float32", "bf16", "int32"};
  if (trials.min_bytes && trials.max_bytes && *trials.min_bytes > *trials.max_bytes) {
    throw InputError("--min-bytes is above --max-bytes. Swap them.");
  }
}

void add_commands(CLI::App& app, Request& request) {
  CLI::App& train = add_command(app, request, Command::train, "train", "Train from a step file");
  add_count<int64_t>(train, "--steps", request.steps, 0,
                     "The step to train up to. Without it: train.steps");
  const auto named = [](const std::string& path) {
    return path.empty() ? "the name is empty" : "";
  };
  CLI::Option* out =
      train
          .add_option("--out", request.out,
                      "For checkpoints, metrics and the report. Without it: a new folder in runs/")
          ->type_name("DIR")
          ->check(named);
  CLI::Option* resume = train.add_flag(
      "--resume", request.resume,
      "Go on from the newest checkpoint of --out, or of this file's last run in runs/");
  train.add_flag("--no-save", request.no_save, "Write no checkpoint, metrics or report")
      ->excludes(out, resume);

  CLI::App& predict =
      add_command(app, request, Command::predict, "predict", "Run a checkpoint on new rows");
  predict
      .add_option("--checkpoint", request.checkpoint,
                  "A run's folder, a checkpoint, or a safetensors file")
      ->required()
      ->type_name("PATH");
  add_repeated(predict, "--data", "FILE", request.data,
               "The new rows. Repeat it for several arrays")
      ->required();
  predict.add_option("--out", request.out, "Write the CSV here, not to standard output")
      ->type_name("FILE")
      ->check(named);
  predict.add_flag("--raw", request.raw,
                   "Give the model's outputs, not a classifier's predictions");

  add_command(app, request, Command::validate, "validate",
              "Check a step file and its data, without a GPU");

  CLI::App& verify =
      add_command(app, request, Command::verify, "verify", "Compare replays with eager libtorch");
  add_count<int64_t>(verify, "--steps", request.steps, 1, "How many to compare. Without it: 3");
  add_names(verify, "--topology", request.names,
            "These topologies, or all. Without it: the file's");

  CLI::App& plan =
      add_command(app, request, Command::plan, "plan", "Print nodes, streams, buckets and memory");
  CLI::Option* dot = plan.add_flag("--dot", request.dot, "Print a Graphviz graph instead");
  plan.add_flag("--program", request.program, "Print the program's text instead")->excludes(dot);

  CLI::App& bench =
      add_command(app, request, Command::bench, "bench", "Time eager and each topology");
  add_names(bench, "--only", request.names, "Time only these: eager, or topologies");
  bench.add_flag("--simulate-link", request.simulate_link,
                 "On one GPU, take the time that 8 ranks at 300 GB/s and 20 us would");
  bench
      .add_flag("--profile", request.profile,
                "Time each call, and compare it with the device's limits")
      ->excludes("--only", "--simulate-link");

  add_trial_options(add_command(app, request, Command::collectives, "collectives",
                                "Check and time every collective, eager and captured"),
                    request.trials);
}

void check_names(const Request& request) {
  if (!request.device.empty()) check_choice("device", request.device, {"cpu", "cuda"});
  std::vector<std::string> choices{request.command == Command::bench ? eager_name
                                                                     : all_topologies_name};
  for (const Topology topology : {Topology::serial, Topology::overlap, Topology::parallel,
                                  Topology::custom, Topology::measured}) {
    choices.emplace_back(name_of(topology));
  }
  for (const std::string& name : request.names) check_choice("topology", name, choices);
}

}  // namespace

Request parse_request(const std::vector<std::string>& arguments) {
  Request request;
  CLI::App app("Compiles a training step into one CUDA graph, and replays it.", "stepgraph");
  app.set_version_flag("--version", "", "Print the version and exit");
  app.require_subcommand(1);
  app.get_formatter()->column_width(28);
  add_commands(app, request);

  std::string usage = "stepgraph";
  if (!arguments.empty() && !arguments[0].starts_with('-')) {
    std::vector<std::string> names;
    for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
    check_choice("command", arguments[0], names);
    usage += " " + arguments[0];
  }
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    return {.command = Command::help, .help = app.help()};
  } catch (const CLI::CallForVersion&) {
    return {.command = Command::version};
  } catch (const CLI::ParseError& error) {
    throw InputError(fmt::format("{}. See `{} --help`.", error.what(), usage));
  }
  check_names(request);
  complete(request.trials);
  return request;
}

}  // namespace stepgraph::cli
