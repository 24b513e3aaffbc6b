#include "stepgraph/trainer/checkpoint/manifest.h"

#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stepgraph/trainer/stepfile/syntax/limits.h"

namespace stepgraph::checkpoint {
namespace {

using nlohmann::json;

constexpr int deepest = 8;

template <typename T>
json or_null(const std::optional<T>& value) {
  return value ? json(*value) : json();
}

std::string dump(const json& value, int indent = -1) {
  return value.dump(indent, ' ', false, json::error_handler_t::replace);
}

json field_object(const Field& field) {
  json object{{"name", field.name},
              {"shape", field.shape},
              {"classes", or_null(field.classes)},
              {"columns", field.columns}};
  for (const auto& [categories, fill, flagged, mean, deviation] : field.encoding) {
    object["encoding"].push_back({{"categories", categories},
                                  {"fill", fill},
                                  {"flagged", flagged},
                                  {"mean", mean},
                                  {"deviation", deviation}});
  }
  if (!field.labels.empty()) object["labels"] = field.labels;
  return object;
}

ColumnEncoding read_column(const json& object) {
  ColumnEncoding column{object.at("categories"), object.at("fill"), object.at("flagged"),
                        object.at("mean"), object.at("deviation")};
  const bool fills =
      column.categories.empty() ||
      (column.fill >= 0 && column.fill < static_cast<double>(column.categories.size()));
  if (!fills || column.deviation <= 0 || !std::ranges::is_sorted(column.categories))
    throw std::range_error("a column's encoding is impossible");
  return column;
}

int64_t count_of(const json& value, int64_t least = 0, int64_t most = int64_t{1} << 62) {
  if (value.is_number_integer() && value.get<int64_t>() >= least && value.get<int64_t>() <= most) {
    return value.get<int64_t>();
  }
  throw std::range_error(dump(value) + " is out of range");
}

Field read_field(const json& object) {
  Field field{.name = object.at("name"), .columns = object.at("columns")};
  for (const json& size : object.at("shape"))
    field.shape.push_back(count_of(size, 1, limits::size));
  if (count_elements(field.shape, 1) > limits::tensor_elements)
    throw std::range_error("a row is too large");
  if (!object.at("classes").is_null()) field.classes = count_of(object["classes"], 1);
  field.encoding = mapped(object.value("encoding", json::array()), read_column);
  if (!field.encoding.empty() && (field.encoding.size() != field.columns.size() ||
                                  field.shape != std::vector{width_of(field.encoding)}))
    throw std::range_error("the encoding does not fit the columns");
  field.labels = object.value("labels", std::vector<std::string>());
  if (!field.labels.empty() && std::ssize(field.labels) != field.classes.value_or(2))
    throw std::range_error("the labels do not fit the classes");
  return field;
}

Manifest manifest_of(const json& object) {
  const json& data = object.at("data");
  Manifest manifest{.step = count_of(object.at("step")),
                    .rows_drawn = count_of(data.at("rows_drawn")),
                    .position = {count_of(data.at("pass")), count_of(data.at("row"))},
                    .ranks = count_of(object.at("ranks"), 1),
                    .device = object.at("device"),
                    .optimizer = object.at("optimizer"),
                    .settings = object.at("settings")};
  for (const json& input : data.at("inputs")) manifest.layout.inputs.push_back(read_field(input));
  if (manifest.layout.inputs.empty()) throw std::range_error("there is no input");
  if (!data.at("target").is_null()) manifest.layout.target = read_field(data["target"]);
  if (data.contains("split_seed")) manifest.split_seed = count_of(data["split_seed"], 0, INT64_MAX);
  for (const json& layer : object.value("layers", json::array())) {
    manifest.layers.push_back({layer.at("path"), layer.at("text"),
                               static_cast<uint32_t>(count_of(layer.at("checksum")))});
  }
  if (!object.at("loss").is_null()) manifest.scores.loss = object["loss"].get<double>();
  if (!object.at("best_validation_step").is_null()) {
    manifest.scores.best_validation_step = count_of(object["best_validation_step"]);
    manifest.scores.best_validation_loss = object.at("best_validation_loss").get<double>();
  }
  for (const char* name : {weights_name, state_name}) {
    const json& file = object.at("files").at(name);
    manifest.files[name] = {count_of(file.at("bytes")),
                            static_cast<uint32_t>(count_of(file.at("crc32c")))};
  }
  return manifest;
}

}  // namespace

Manifest about_weights(const Manifest& manifest) {
  return {.settings = manifest.settings,
          .layout = manifest.layout,
          .split_seed = manifest.split_seed,
          .layers = manifest.layers,
          .files = {{weights_name, {}}, {state_name, {}}}};
}

std::string to_text(const Manifest& manifest) {
  const auto& [inputs, target] = manifest.layout;
  const bool is_plain =
      (inputs.empty() || inputs[0].encoding.empty()) && (!target || target->labels.empty());
  json object{{"version", is_plain ? 1 : format_version},
              {"step", manifest.step},
              {"ranks", manifest.ranks},
              {"device", manifest.device},
              {"optimizer", manifest.optimizer},
              {"settings", manifest.settings},
              {"loss", or_null(manifest.scores.loss)},
              {"best_validation_loss", or_null(manifest.scores.best_validation_loss)},
              {"best_validation_step", or_null(manifest.scores.best_validation_step)},
              {"data",
               {{"rows_drawn", manifest.rows_drawn},
                {"pass", manifest.position.pass},
                {"row", manifest.position.row},
                {"target", target ? field_object(*target) : json()}}}};
  for (const Field& input : inputs) object["data"]["inputs"].push_back(field_object(input));
  if (manifest.split_seed) object["data"]["split_seed"] = *manifest.split_seed;
  for (const auto& [path, text, checksum] : manifest.layers)
    object["layers"].push_back({{"path", path}, {"text", text}, {"checksum", checksum}});
  for (const auto& [name, file] : manifest.files) {
    object["files"][name] = {{"bytes", file.bytes}, {"crc32c", file.crc32c}};
  }
  const uint32_t sum = crc32c(dump(object));
  object["crc32c"] = sum;
  return dump(object, 1) + "\n";
}

Manifest parse_manifest(std::string_view text, const std::string& path) {
  // Writing a value out recurses, so its depth has to be bounded.
  const auto shallow = [](int depth, json::parse_event_t, json&) { return depth <= deepest; };
  json object = json::parse(text, shallow, false);
  if (!object.is_object() || !object.contains("crc32c")) {
    throw DamageError({path}, "it is cut short, or no checkpoint's manifest.");
  }
  const json sum = std::move(object["crc32c"]);
  object.erase("crc32c");
  if (sum != crc32c(dump(object))) throw DamageError({path}, "its checksum is wrong.");
  try {
    if (count_of(object.at("version"), 1) <= format_version) return manifest_of(object);
  } catch (const std::exception& error) {
    throw DamageError({path}, fmt::format("its contents make no sense: {}.", error.what()));
  }
  throw InputError(
      {path},
      fmt::format("it has format version {}, and this stepgraph knows {}. Upgrade stepgraph.",
                  dump(object["version"]), format_version));
}

}  // namespace stepgraph::checkpoint
