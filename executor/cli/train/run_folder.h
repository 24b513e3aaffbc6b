#pragma once

#include <filesystem>
#include <optional>

#include "stepgraph/executor/checkpoint/shelf.h"
#include "stepgraph/executor/cli/console.h"
#include "stepgraph/support/files.h"

namespace stepgraph::cli {

/// The folder of `--out`, which the first rank alone writes, and only one run at a time.
class RunFolder {
 public:
  static constexpr const char* page_name = "report.html";
  static constexpr const char* trace_name = "timeline.json";

  /// Throws InputError if a run could not use the folder. It changes nothing.
  static void check(const std::filesystem::path& path, bool resume);

  static bool has_checkpoint(const std::filesystem::path& path);

  /// Makes and locks it.
  RunFolder(std::filesystem::path path, bool resume);

  const std::filesystem::path& path() const { return path_; }
  checkpoint::Shelf shelf() const { return checkpoint::Shelf(path_ / checkpoint::Shelf::name); }

  /// The run has taken its last step, so the same launcher's next one is a new run.
  void mark_ended() const;

  /// Names the newer ones, which are damaged, and sets them aside.
  std::optional<checkpoint::Found> newest_checkpoint(const Console& console) const;

 private:
  std::filesystem::path path_;
  std::optional<OutputFile> lock_;
};

}  // namespace stepgraph::cli
