#pragma once

#include <filesystem>
#include <optional>

#include "stepgraph/support/files.h"
#include "stepgraph/trainer/checkpoint/manager.h"
#include "stepgraph/trainer/cli/common/console.h"
#include "stepgraph/trainer/cli/common/request.h"

namespace stepgraph::cli {

/// A run's folder, which the first rank alone writes, and only one run at a time.
class RunFolder {
 public:
  static constexpr const char* page_name = "report.html";
  static constexpr const char* trace_name = "timeline.json";

  /// Throws InputError if a run could not use the folder. It changes nothing.
  static void check(const std::filesystem::path& path, bool resume);

  /// In its `checkpoints`, or as a copy.
  static bool has_checkpoint(const std::filesystem::path& path);
  /// Whether a run there has got as far as its first step.
  static bool has_begun(const std::filesystem::path& path);
  /// Whether torchrun is starting the run in that folder again.
  static bool is_own_restart(const std::filesystem::path& path);

  /// Makes and locks it.
  RunFolder(std::filesystem::path path, bool resume);

  const std::filesystem::path& path() const { return path_; }
  checkpoint::Manager manager() const {
    return checkpoint::Manager(path_ / checkpoint::Manager::name);
  }

  /// The run has taken its last step, so the same launcher's next one is a new run.
  void mark_ended() const;

  /// Hands copies to the manager first. Names the newer ones, which are damaged, and sets them
  /// aside.
  std::optional<checkpoint::Found> newest_checkpoint(const Console& console) const;

 private:
  std::filesystem::path path_;
  std::optional<OutputFile> lock_;
};

// Which folder `train` saves to.

/// The run that `--out` names, which need not exist yet. Without that flag, the one in runs/ that
/// `--resume` or a restart by torchrun goes on with, if there is one. It changes nothing.
std::optional<std::filesystem::path> existing_run_folder(const Request& request);

/// Makes runs/NAME-N, where NAME is the step file's and N is higher than any there. Throws
/// InputError if it cannot.
std::filesystem::path make_run_folder(const Request& request);

/// The weights that a run started from need not outlast its first checkpoint.
std::vector<std::string> overrides_of(const Request& request, bool has_checkpoint);

}  // namespace stepgraph::cli
