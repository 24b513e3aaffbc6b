#include "stepgraph/executor/job/profile.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stepgraph/executor/cli/commands.h"

namespace stepgraph::cli {

int profile_command(const Context& context) {
  const Profile result = profile(context.request.file, context.options);
  constexpr std::string_view heading = "{:>9} {:>6} {:>9} {:>9} {:>9} {:>9}  {}\n";
  std::string text =
      fmt::format("{} on {}, on one stream. A copy moves {:.0f} GB/s here.\n", context.request.file,
                  context.place(), result.bytes_per_us / 1e3) +
      fmt::format(heading, "gap us", "calls", "us each", "limit us", "MB", "GFLOP", "call");
  Json calls = Json::array();
  double total = 0;
  double gap = 0;
  for (const ProfileRow& row : result.rows) {
    text += fmt::format("{:>9.1f} {:>6} {:>9.1f} {:>9.1f} {:>9.2f} {:>9.2f}  {}{}\n", row.gap_us(),
                        row.count, row.us, row.limit_us, row.bytes / 1e6, row.operations / 1e9,
                        row.call, row.scope.empty() ? "" : " in " + row.scope);
    calls.push_back({{"call", row.call},
                     {"scope", row.scope},
                     {"count", row.count},
                     {"us", row.us},
                     {"limit_us", row.limit_us},
                     {"bytes", row.bytes},
                     {"operations", row.operations}});
    total += static_cast<double>(row.count) * row.us;
    gap += row.gap_us();
  }
  context.console.print(
      text + fmt::format("All calls take {:.1f} us, of which {:.1f} are gaps.\n", total, gap));
  context.console.answer({{"device", context.device_name()},
                          {"bytes_per_us", result.bytes_per_us},
                          {"calls", std::move(calls)}});
  return done;
}

}  // namespace stepgraph::cli
