#include "stepgraph/trainer/cli/common/progress.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/support/error.h"

namespace stepgraph::cli {
namespace {

constexpr std::chrono::milliseconds redraw_interval(80);

std::string three_digits(double value) {
  return fmt::format("{:.{}f}", value, value < 9.995 ? 2 : value < 99.95 ? 1 : 0);
}

std::string whole_seconds(double seconds) {
  const int64_t total = std::llround(seconds);
  if (total < 60) return fmt::format("{}s", total);
  if (total < 3600) return fmt::format("{}m{:02}s", total / 60, total % 60);
  return fmt::format("{}h{:02}m", total / 3600, total / 60 % 60);
}

// `950`, `12.3k`, `1.20M`
std::string format_count(double count) {
  if (count < 999.5) return fmt::format("{:.3g}", count);
  if (count < 999.5e3) return three_digits(count / 1e3) + "k";
  return count < 999.5e6 ? three_digits(count / 1e6) + "M" : three_digits(count / 1e9) + "G";
}

}  // namespace

std::string format_seconds(double seconds) {
  if (seconds < 999.5e-6) return three_digits(seconds * 1e6) + " us";
  if (seconds < 0.9995) return three_digits(seconds * 1e3) + " ms";
  return seconds < 60 ? three_digits(seconds) + " s" : whole_seconds(seconds);
}

std::string counted(int64_t count, const std::string& noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string step_label(int64_t step, int64_t steps) {
  return fmt::format("step {:>{}}/{}", step, fmt::formatted_size("{}", steps), steps);
}

std::string progress_line(const Progress& progress, size_t width) {
  const auto& [step, steps, loss, rate, step_seconds, samples_per_second] = progress;
  enum Part : uint8_t { step_part, loss_part, rate_part, time_part, samples_part, left_part };
  std::vector<std::string> parts{
      step_label(step, steps),
      loss ? fmt::format("loss {:#.4g}", *loss) : "",
      rate ? fmt::format("lr {:.2e}", *rate) : "",
      format_seconds(step_seconds) + "/step",
      format_count(samples_per_second) + " samples/s",
      whole_seconds(static_cast<double>(steps - step) * step_seconds) + " left",
  };
  const auto joined = [&] {
    std::vector<std::string> shown = parts;
    std::erase(shown, "");
    return fmt::format("{}", fmt::join(shown, "  "));
  };
  for (const Part part : {rate_part, samples_part, time_part, left_part, loss_part}) {
    std::string line = joined();
    if (line.size() <= width) return line;
    parts[part].clear();
  }
  return joined().substr(0, width);
}

ProgressDisplay::ProgressDisplay(const Console& console, int64_t log_every)
    : console_(console), log_every_(log_every), live_(console.columns() > 0) {}

ProgressDisplay::~ProgressDisplay() {
  try {
    console_.print(drawn_ ? "\n" : pending_);
  } catch (const Error&) {
    // Ignore it: the terminal is gone.
  }
}

void ProgressDisplay::show(const Progress& progress) {
  const bool last = progress.step == progress.steps;
  if (!live_) {
    if (last || progress.step == 1 || progress.step % log_every_ == 0) {
      pending_ += progress_line(progress) + "\n";
    }
    return;
  }
  const auto now = std::chrono::steady_clock::now();
  if (now < next_draw_ && !last) return;
  next_draw_ = now + redraw_interval;
  // Some terminals wrap as soon as the last column is written.
  console_.print("\r" + progress_line(progress, std::max(console_.columns() - 1, 1)) + "\033[K");
  drawn_ = true;
}

void ProgressDisplay::flush() {
  console_.print(std::exchange(pending_, {}));
}

void ProgressDisplay::keep(const std::string& line) {
  flush();
  if (drawn_) console_.print("\r\033[K");
  console_.print(line + "\n");
  drawn_ = false;
  next_draw_ = {};
}

}  // namespace stepgraph::cli
