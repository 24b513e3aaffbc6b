#pragma once

#include <future>
#include <optional>

#include "stepgraph/support/stopwatch.h"
#include "stepgraph/trainer/cli/train/run_folder.h"
#include "stepgraph/trainer/job/checkpoint.h"
#include "stepgraph/trainer/report/metrics.h"
#include "stepgraph/trainer/report/page.h"

namespace stepgraph::cli {

/// What a run that saves keeps. Every rank has one, and only the first one's has a folder.
class Record {
 public:
  /// `saved_step` is that of the checkpoint that the job was restored from. `held_out` is the
  /// checksum of the rows that the scores are measured on.
  Record(Job& job, const RunFolder* folder, report::Page page, std::optional<int64_t> saved_step,
         std::string held_out = "");

  void log(report::Scalars scalars);
  void add_step_time(double seconds) { page_.step_us.add(1e6 * seconds); }

  /// Writes the metrics now and then, and throws the error of a save that has failed.
  void tend();

  /// Whether the step file's `minutes` have passed since the last save.
  bool save_is_due() const;
  /// All ranks call it together, once their replays have ended. A thread writes the files, and the
  /// next save waits for it.
  void save(const checkpoint::Scores& scores);

  /// Writes the report, and waits for the last save.
  void finish();

 private:
  void rescore(const checkpoint::Scores& scores) const;
  void write_page();

  Job& job_;
  const RunFolder* folder_;
  report::Page page_;
  std::optional<report::MetricsLog> metrics_;
  std::optional<int64_t> saved_step_;
  std::string held_out_;
  Stopwatch since_save_;
  Stopwatch since_page_;
  Stopwatch since_flush_;
  bool wants_memory_ = true;
  std::future<void> saving_;
};

}  // namespace stepgraph::cli
