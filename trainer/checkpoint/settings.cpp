#include "stepgraph/trainer/checkpoint/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/support/checksum.h"

namespace stepgraph::checkpoint {
namespace {

uint32_t checksum_of(const Value& value) {
  constexpr std::array unseen{"init", "frozen", "stream", "after"};
  std::vector<uint32_t> parts;
  for (const Value& item : value.items) {
    if (std::ranges::count(unseen, item.key) == 0) parts.push_back(checksum_of(item));
  }
  if (value.type != nullptr) std::ranges::sort(parts);  // a table's keys have no order
  return crc32c(fmt::format("{} {} {} {} {} {}", value.key, value.flag, value.integer, value.number,
                            value.text, parts));
}

}  // namespace

std::string layers_checksum(const StepFile& file) {
  return fmt::format("{:08x}", checksum_of(file.model));
}

std::optional<std::string> layers_difference(const Manifest& manifest, const StepFile& file,
                                             const ModelSummary& model) {
  if (!manifest.layers.empty()) return first_difference(manifest.layers, model.outline);
  const auto before = manifest.setting(model_setting);
  if (!before || before == layers_checksum(file)) return std::nullopt;
  return "the layers are written otherwise than those that it was trained with, and it holds only "
         "their checksum";
}

void require_same_layers(const Found& found, const StepFile& file, const ModelSummary& model) {
  const std::optional<std::string> difference = layers_difference(found.manifest, file, model);
  if (!difference) return;
  throw InputError({found.folder},
                   fmt::format("{}. Use the run's own step file and overrides, or start a new run "
                               "from its weights with `weights:`.",
                               *difference));
}

std::string held_out_checksum(const Dataset& dataset, double scale) {
  uint32_t sum =
      crc32c(fmt::format("{} {} {}", dataset.rows(Split::validation), dataset.span(), scale));
  const size_t columns = dataset.columns(Split::validation).size();
  for (size_t i = 0; i < columns; ++i) sum = dataset.checksum(Split::validation, i, sum);
  return fmt::format("{:08x}", sum);
}

}  // namespace stepgraph::checkpoint
