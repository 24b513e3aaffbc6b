#include "stepgraph/trainer/checkpoint/follow.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/support/checksum.h"

namespace stepgraph::checkpoint {
namespace {

using HeldOut = DataSpec::HeldOut;

// Another split would validate on rows that the weights were trained on.
void keep_split(const DataSpec& spec, const Manifest& manifest, Arranged& data) {
  const std::optional<uint64_t> own = data.dataset->split_seed();
  if (!own || own == manifest.split_seed || manifest.setting(held_out_count_setting) == "0") return;
  if (!manifest.split_seed && spec.split == HeldOut::random) return;
  data.dataset = with_split(data.dataset, manifest.split_seed);
  data.notes.push_back(
      manifest.split_seed
          ? fmt::format("The held-out rows are drawn from the checkpoint's seed, {}.",
                        *manifest.split_seed)
          : "The last rows are held out, as for the checkpoint. `data.split: random` changes "
            "that.");
}

bool held_out_the_tail_of(const std::shared_ptr<Dataset>& dataset, double scale,
                          const Manifest& manifest) {
  const auto rows = [&](Split split) { return std::to_string(dataset->rows(split)); };
  const auto checksum = manifest.setting(held_out_setting);
  return manifest.setting(training_count_setting) == rows(Split::train) &&
         manifest.setting(held_out_count_setting) == rows(Split::validation) &&
         (!checksum || checksum == held_out_checksum(*with_split(dataset, std::nullopt), scale));
}

void list(std::string_view caption, const std::vector<std::string>& names,
          std::vector<std::string>& notes) {
  if (!names.empty()) notes.push_back(fmt::format("{}: {}.", caption, fmt::join(names, ", ")));
}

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

Arranged data_to_resume(const StepFile& file, std::shared_ptr<Dataset> dataset,
                        const Found& found) {
  const auto& [folder, manifest] = found;
  // An earlier checkpoint, or the file's `weights`, may have brought its own split.
  const bool is_read =
      file.data.format == DataSpec::Format::csv || file.data.format == DataSpec::Format::arrays;
  if (is_read && file.data.split != HeldOut::tail && !dataset->split_seed())
    dataset = with_split(dataset, file.seed);
  Arranged data = arrange_like(std::move(dataset), manifest.layout, /*strict=*/true, {folder});
  keep_split(file.data, manifest, data);
  return data;
}

Start start_of(const StepFile& file, std::shared_ptr<Dataset> dataset, int ranks) {
  const auto with_labels = [&](const std::shared_ptr<Dataset>& data) {
    return with_labels_for(
        data, [&] { return check_model(file, data->layout(), ranks).classes.value_or(0); });
  };
  if (!file.weights) return {with_labels(dataset)};
  const auto& [path, strict, where] = *file.weights;
  const auto [tensors, found] = find_weights(path, refuse_damage);
  Arranged data{std::move(dataset)};
  if (found) {
    const Manifest& manifest = found->manifest;
    data = arrange_like(data.dataset, manifest.layout, strict, {found->folder});
    // The tail suited that run's file, and may not suit another.
    if (data.dataset->split_seed() &&
        (manifest.split_seed || held_out_the_tail_of(data.dataset, file.data.scale, manifest))) {
      keep_split(file.data, manifest, data);
    }
  }
  if (!found || !strict) data.dataset = with_labels(data.dataset);
  const ModelSummary model = check_model(file, data.dataset->layout(), ranks);
  Start start{data.dataset, read_weights(tensors, model, strict, where), std::move(data.notes)};
  if (!strict) {
    list("Loaded from " + tensors.string(), start.weights.loaded, start.notes);
    list("Not loaded, so at their initial values", start.weights.not_loaded, start.notes);
    list("In that file, and not in the model", start.weights.unused, start.notes);
  }
  if (!found) return start;
  const auto scale = found->manifest.setting(scale_setting);
  if (scale && scale != fmt::to_string(file.data.scale)) {
    start.notes.push_back(
        fmt::format("The weights were trained with data.scale {}, and this run has {}.", *scale,
                    file.data.scale));
  }
  const auto difference = layers_difference(found->manifest, file, model);
  if (difference && start.weights.not_loaded.empty())
    start.notes.push_back(fmt::format("The weights are from another model: {}.", *difference));
  return start;
}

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
