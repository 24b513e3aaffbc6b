#include "stepgraph/trainer/layers/outline.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/support/checksum.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/trainer/layers/builder.h"

namespace stepgraph {
namespace {

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

const OutlinedLayer& first_unknown(const Outline& outline, const Outline& other) {
  std::set<uint32_t> known;
  for (const OutlinedLayer& layer : other) known.insert(layer.checksum);
  return *std::find_if(outline.begin(), outline.end() - 1,
                       [&](const OutlinedLayer& layer) { return !known.contains(layer.checksum); });
}

// Dimensions count from the front, and one size stands for a pair of it.
std::string spell(const Value& value, const Type& type, int64_t dimensions) {
  const bool is_list = type.kind == Type::Kind::list;
  const Type& element = is_list ? *type.element : type;
  if (element.kind != Type::Kind::integer) return text_of(value, type);
  std::vector<int64_t> numbers = is_list ? value.integers() : std::vector{value.integer};
  if (element.least == layers::dim_type().least) {
    for (int64_t& dim : numbers) dim += dim < 0 ? dimensions : 0;
    std::ranges::sort(numbers);
  }
  if (type.bare_element && numbers.size() == 2 && numbers[0] == numbers[1]) numbers.pop_back();
  return fmt::to_string(fmt::join(numbers, " "));
}

std::string spell(const Value& options, int64_t dimensions) {
  std::string text = options.text;
  for (const Key& key : options.type->keys) {
    const bool in_weights = is_among(key.name, {"out", "count", "bias", "affine", "tie"}) ||
                            (key.name == "dim" && is_among(options.text, {"embedding", "tables"}));
    if (key.shared || in_weights || is_among(key.name, {"dropout", "momentum"})) continue;
    const Value* given = options.find(key.name);
    if (given == nullptr) continue;
    const Value* fallback = key.name == "stride" ? options.find("kernel") : nullptr;
    if (key.has_default) fallback = &key.fallback;
    const std::string value = spell(*given, *key.type, dimensions);
    if (fallback == nullptr || value != spell(*fallback, *key.type, dimensions))
      text += fmt::format(", {} {}", key.name, value);
  }
  return text;
}

}  // namespace

void layers::add_to_outline(const Context& layer, const std::string& path, bool has_weights,
                            TensorTypes& outputs, Outline& outline) {
  const std::string& kind = layer.options().text;
  if (is_among(kind, {"sequential", "repeat"})) return;
  const TensorType& input = layer.inputs()[0];
  const bool reshapes = is_among(kind, {"reshape", "flatten", "squeeze", "unsqueeze"});
  if (is_among(kind, {"identity", "dropout"}) || (reshapes && input.shape == outputs[0].shape)) {
    outputs[0].checksum = input.checksum;
    return;
  }
  std::string text = "add";
  if (reshapes) {
    text = "reshape to " + describe(outputs[0].shape);
  } else if (kind != "residual") {
    text =
        spell(layer.options(), 1 + std::max(std::ssize(input.shape), std::ssize(outputs[0].shape)));
  }
  std::vector<uint32_t> sources = mapped(layer.consumed(), &TensorType::checksum);
  if (is_among(text, {"add", "mul"})) std::ranges::sort(sources);
  // A layer's path says which weights it gets. A residual's are those of the layers inside.
  const std::string owner = has_weights && kind != "residual" ? path : "";
  const uint32_t sum = crc32c(fmt::format("{} {} {}", owner, text, sources));
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i].checksum = sum + i;
  outline.push_back({path, text, sum});
}

std::optional<std::string> first_difference(const Outline& trained, const Outline& now) {
  if (trained.back().checksum == now.back().checksum) return std::nullopt;
  const auto name = [](const OutlinedLayer& layer) {
    return layer.path.empty() ? layer.text : fmt::format("layer {} ({})", layer.path, layer.text);
  };
  const std::string before = name(first_unknown(trained, now));
  const std::string after = name(first_unknown(now, trained));
  if (before == after) return before + " has another input than it was trained with";
  return fmt::format("the step file has {} where it was trained with {}", after, before);
}

}  // namespace stepgraph
