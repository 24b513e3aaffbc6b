#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "stepgraph/collectives/common/membership.h"

namespace stepgraph {

struct LaunchOptions {
  /// After one rank fails, the others have this long to end by themselves, and as long again
  /// between SIGTERM and SIGKILL.
  std::chrono::milliseconds grace = std::chrono::seconds(3);
  /// Ranks that still run after this long are ended, and the result is 124.
  std::optional<std::chrono::milliseconds> time_limit;
  /// Sends each rank's output to `rank<N>.log` in this folder, not to the launcher's own.
  std::optional<std::filesystem::path> log_folder;
  /// More variables for every rank.
  std::map<std::string, std::string> environment;
  /// For ranks that save when they are asked to stop: it replaces the first `grace` after a signal,
  /// or after a rank's exit code 130. Any other failure then outranks that code, and SIGHUP is
  /// passed on too.
  std::optional<std::chrono::milliseconds> time_to_save;
};

/// Runs `ranks` copies of the program `argv` on this machine, hosts their store on loopback, and
/// waits for them. Passes SIGINT and SIGTERM on. No rank outlives the call, or the calling process.
/// Returns 0, or the exit code of the first rank that failed: 128 + N if signal N ended it.
int launch_ranks(int ranks, const std::vector<std::string>& argv,
                 const LaunchOptions& options = {});

}  // namespace stepgraph
