// `bench`, with and without --profile.
#include <map>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/trainer/cli/common/commands.h"
#include "stepgraph/trainer/job/profile.h"

namespace stepgraph::cli {
namespace {

constexpr const char* no_link_name = "no link";

// Prints a row, adds it to the answer, and returns its microseconds.
double bench(const Context& context, const std::string& name, const JobOptions& options,
             Json& answer) {
  const std::string& file = context.request.file;
  const auto [us, spread, host_us, held_mib, startup_s] =
      name == eager_name
          ? bench_eager(file, options)
          : bench_replay(file, with_topology(options, name == no_link_name ? "serial" : name));
  constexpr std::string_view columns = "{:<9} {:>12} {:>7} {:>12} {:>9} {:>10}\n";
  if (!answer.contains("results")) {
    context.console.print(
        fmt::format("{} on {}{}\n", file, context.place(),
                    context.request.simulate_link ? ", with a simulated link" : "") +
        fmt::format(columns, "", "us/step", "spread", "host us", "held MiB", "startup s"));
  }
  const auto fixed = [](double value, int digits) { return fmt::format("{:.{}f}", value, digits); };
  context.console.print(fmt::format(columns, name, fixed(us, 1), fixed(spread, 2),
                                    fixed(host_us, 1), held_mib ? fixed(*held_mib, 0) : "-",
                                    fixed(startup_s, 2)));
  answer["results"].push_back({{"name", name},
                               {"us", us},
                               {"spread", spread},
                               {"host_us", host_us},
                               {"held_mib", or_null(held_mib)},
                               {"startup_s", startup_s}});
  return us;
}

// Both have one compute stream, so they differ only in where the collectives run.
void report_overlap(const Console& console, const std::map<std::string, double>& times,
                    Json& answer) {
  if (!times.contains("serial") || !times.contains("overlap")) return;
  const double communication = times.at("serial") - times.at(no_link_name);
  if (communication <= 0) return;
  const double hidden = (times.at("serial") - times.at("overlap")) / communication;
  console.print(fmt::format("overlap hides {:.0f}% of the {:.0f} us of simulated communication.\n",
                            100 * hidden, communication));
  answer["communication_us"] = communication;
  answer["hidden_share"] = hidden;
}

}  // namespace

int bench_command(const Context& context) {
  std::vector<std::string> names = context.request.names;
  if (names.empty()) {
    names = topologies_of(context.file);
    names.insert(names.begin(), eager_name);
  }
  Json answer{{"device", context.device_name()},
              {"ranks", context.ranks},
              {"simulated", context.request.simulate_link}};
  std::map<std::string, double> times;
  JobOptions options = context.options;
  if (context.request.simulate_link) {
    options.communicator =
        Communicator::from_environment({.device = options.device,
                                        .priority = context.file.streams.comm_priority,
                                        .simulated_link = SimulatedLink()});
    times[no_link_name] = bench(context, no_link_name, context.options, answer);
  }
  for (const std::string& name : names) times[name] = bench(context, name, options, answer);
  if (context.request.simulate_link) report_overlap(context.console, times, answer);
  context.console.answer(answer);
  return done;
}

int profile_command(const Context& context) {
  const Profile result = profile(context.request.file, context.options);
  context.console.print(fmt::format("{} on {}, on one stream. {}", context.request.file,
                                    context.place(), to_text(result)));
  Json calls = Json::array();
  for (const ProfileRow& row : result.rows) {
    calls.push_back({{"call", row.call},
                     {"scope", row.scope},
                     {"count", row.count},
                     {"us", row.us},
                     {"limit_us", row.limit_us},
                     {"bytes", row.bytes},
                     {"operations", row.operations}});
  }
  context.console.answer({{"device", context.device_name()},
                          {"bytes_per_us", result.bytes_per_us},
                          {"calls", std::move(calls)}});
  return done;
}

}  // namespace stepgraph::cli
