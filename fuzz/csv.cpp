// Two bytes choose the columns and the other settings. The file follows.
#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>
#include <vector>

#include "fuzz.h"
#include "stepgraph/trainer/data/csv/table.h"

namespace stepgraph::fuzz {
namespace {

// Takes the lowest digit off `choices`, in the base that is the number of options.
template <typename T>
T pick(int& choices, const std::vector<T>& options) {
  const auto count = static_cast<int>(options.size());
  return options[std::exchange(choices, choices / count) % count];
}

void check(const csv::Table& table, const DataSpec& spec, TargetKind kind) {
  const size_t rows = table.lines.size();
  const size_t targets =
      rows *
      (kind == TargetKind::classes ? std::min<size_t>(1, spec.target.size()) : spec.target.size());
  const auto finite = [](float value) { return std::isfinite(value); };
  require(rows > 0 && !table.input_names.empty(), "a table is not empty");
  require(std::ranges::adjacent_find(table.lines, std::greater_equal()) == table.lines.end(),
          "each row has a later line");
  require(table.inputs.size() == rows * table.input_names.size(), "each row has every input");
  require(spec.inputs.empty() || table.input_names.size() == spec.inputs.size(),
          "the inputs are those that were asked for");
  require(table.labels.size() == (kind == TargetKind::classes ? targets : 0) &&
              table.labels.size() + table.targets.size() == targets,
          "each row has every target");
  require(std::ranges::none_of(table.inputs, [](float value) { return std::isinf(value); }) &&
              std::ranges::all_of(table.targets, finite),
          "numbers are finite, or missing");
  require(std::ranges::all_of(table.labels, [](int64_t label) { return label >= 0; }),
          "labels count from 0");
}

void run(std::string_view input) {
  using Names = std::vector<std::string>;
  int columns = take_byte(input);
  int settings = take_byte(input);
  DataSpec spec;
  spec.files = {as_file(input)};
  spec.target = pick<Names>(columns, {{"y"}, {}, {"y", "Y 2"}, {"1"}});
  spec.ignore = pick<Names>(columns, {{}, {"id"}, {""}, {"y"}});
  spec.inputs = pick<Names>(columns, {{}, {"a"}, {"b", "a", "a"}, {"0", "1", ""}});
  const auto kind = pick<TargetKind>(
      settings, {TargetKind::classes, TargetKind::probabilities, TargetKind::numbers});
  spec.delimiter = pick<std::optional<char>>(settings, {{}, ',', ';', '\t', ' ', '"', '\n'});
  spec.decimal = pick<std::optional<char>>(settings, {{}, '.', ','});
  spec.scale = pick<double>(settings, {1, 0, -1e300});
  if (const auto table = unless_refused([&] { return csv::read_table(spec, kind); })) {
    check(*table, spec, kind);
  }
}

}  // namespace
}  // namespace stepgraph::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  stepgraph::fuzz::run(stepgraph::fuzz::as_text(data, size));
  return 0;
}
