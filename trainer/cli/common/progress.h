#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "stepgraph/trainer/cli/common/console.h"

namespace stepgraph::cli {

/// `25.3 us`, `1.20 s`, `3m05s`, `2h10m`
std::string format_seconds(double seconds);

/// `1 step`, `3 steps`
std::string counted(int64_t count, const std::string& noun);

/// `step  50/700`
std::string step_label(int64_t step, int64_t steps);

/// Where training stood at one step.
struct Progress {
  int64_t step = 0;
  int64_t steps = 0;
  std::optional<double> loss;
  std::optional<double> rate;
  double step_seconds = 0;
  double samples_per_second = 0;
};

/// The least needed parts are left out until it fits `width`.
std::string progress_line(const Progress& progress, size_t width = std::string::npos);

/// One line that is redrawn on a terminal, and plain lines elsewhere.
class ProgressDisplay {
 public:
  ProgressDisplay(const Console& console, int64_t log_every);
  /// Leaves the cursor on a fresh line.
  ~ProgressDisplay();
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;

  /// Plain lines wait for `flush` or `keep`.
  void show(const Progress& progress);
  void flush();
  /// A line that stays, above the live one.
  void keep(const std::string& line);

 private:
  const Console& console_;
  int64_t log_every_;
  bool live_;
  std::string pending_;
  bool drawn_ = false;  ///< the cursor is on the live line
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace stepgraph::cli
