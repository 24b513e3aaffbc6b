// The first byte chooses checkpoint.json or metrics.jsonl, and the last step. The file follows.
#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "fuzz.h"
#include "stepgraph/trainer/checkpoint/manifest.h"
#include "stepgraph/trainer/report/metrics.h"

namespace stepgraph::fuzz {
namespace {

// Without this, next to no input would get past the manifest's checksum of itself.
std::optional<std::string> with_checksum(std::string_view text) {
  constexpr int most_brackets = 100;  // `dump` recurses
  if (std::ranges::count(text, '[') + std::ranges::count(text, '{') > most_brackets) return {};
  auto object = nlohmann::json::parse(text, nullptr, false);
  if (!object.is_object()) return {};
  object.erase("crc32c");
  const uint32_t sum = crc32c(object.dump());
  object["crc32c"] = sum;
  return object.dump();
}

void fuzz_manifest(std::string_view text) {
  using namespace checkpoint;
  const auto manifest = unless_refused([&] { return parse_manifest(text, "file"); });
  if (!manifest) return;
  require(manifest->step >= 0 && manifest->ranks > 0, "a manifest's counts are in range");
  require(!manifest->layout.inputs.empty(), "a manifest has an input");
  const std::string saved = to_text(*manifest);
  require(to_text(parse_manifest(saved, "saved")) == saved,
          "a manifest that is saved and read stays the same");
}

void fuzz_metrics(std::string_view text, int64_t last_step) {
  report::History history;
  const size_t kept = report::read_metrics(text, last_step, history);
  require(kept == 0 || (kept <= text.size() && text[kept - 1] == '\n'), "whole lines are kept");
  for (const auto& [name, series] : history) {
    for (const report::Series::Point& point : series.points()) {
      require(point.step >= 0 && point.step <= last_step, "steps lie from 0 to the last");
      require(std::isfinite(point.mean), "values are finite");
    }
  }
  require(report::read_metrics(text.substr(0, kept), last_step, history) == kept,
          "what was kept is kept again");
}

void run(std::string_view input) {
  const uint8_t choice = take_byte(input);
  if (choice % 3 == 0) {
    fuzz_manifest(input);
  } else if (choice % 3 == 2) {
    fuzz_metrics(input, choice == 2 ? INT64_MAX : choice);
  } else if (const auto repaired = with_checksum(input)) {
    fuzz_manifest(*repaired);
  }
}

}  // namespace
}  // namespace stepgraph::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  stepgraph::fuzz::run(stepgraph::fuzz::as_text(data, size));
  return 0;
}
