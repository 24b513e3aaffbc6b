#include "stepgraph/trainer/report/metrics.h"

#include <chrono>
#include <cmath>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stepgraph/trainer/report/tensorboard.h"

namespace stepgraph::report {

size_t read_metrics(std::string_view text, int64_t last_step, History& history) {
  size_t kept = 0;
  for (size_t end = 0; (end = text.find('\n', kept)) != std::string_view::npos; kept = end + 1) {
    const auto line = nlohmann::json::parse(text.substr(kept, end - kept), nullptr, false);
    const auto step = line.find("step");
    if (step == line.end() || !step->is_number_integer()) continue;
    Scalars scalars{step->get<int64_t>()};
    if (scalars.step < 0) continue;
    if (scalars.step > last_step) break;
    for (const auto& [name, value] : line.get_ref<const nlohmann::json::object_t&>()) {
      if (name != "step" && name != "time" && value.is_number()) {
        scalars.values.emplace_back(name, value.get<double>());
      }
    }
    add_to_history(scalars, history);
  }
  return kept;
}

MetricsLog::MetricsLog(const std::filesystem::path& folder, int64_t last_step) {
  const std::filesystem::path lines = folder / name;
  if (std::filesystem::exists(lines)) {
    const size_t kept = read_metrics(MappedFile(lines).bytes(), last_step, history_);
    std::filesystem::resize_file(lines, kept);
  }
  lines_file_.emplace(lines, OutputFile::Mode::append);
  // TensorBoard reads a folder's files in the order of their names.
  const double now = seconds_since_1970();
  events_file_.emplace(folder / fmt::format("events.out.tfevents.{:.6f}.stepgraph", now));
  tensorboard::add_start(events_, now, last_step + 1);
}

void MetricsLog::add(const Scalars& scalars) {
  add_to_history(scalars, history_);
  tensorboard::add_scalars(events_, scalars);
  const auto out = std::back_inserter(lines_);
  fmt::format_to(out, R"({{"step":{},"time":{:.3f})", scalars.step, scalars.time);
  for (const auto& [key, value] : scalars.values) {
    if (std::isfinite(value)) {
      fmt::format_to(out, R"(,"{}":{})", key, value);
    } else {
      fmt::format_to(out, R"(,"{}":null)", key);
    }
  }
  lines_ += "}\n";
}

void MetricsLog::flush() {
  lines_file_->write(std::exchange(lines_, {}));
  events_file_->write(std::exchange(events_, {}));
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace stepgraph::report
