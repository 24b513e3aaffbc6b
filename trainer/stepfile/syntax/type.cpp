#include "stepgraph/trainer/stepfile/syntax/type.h"

#include <algorithm>
#include <utility>

#include "stepgraph/trainer/stepfile/syntax/limits.h"

namespace stepgraph {

Key Key::only_for(std::vector<std::string> names) && {
  variants = std::move(names);
  return std::move(*this);
}

const Key* Type::find(std::string_view key) const {
  const auto found = std::ranges::find(keys, key, &Key::name);
  return found == keys.end() ? nullptr : &*found;
}

std::map<std::string, Key, std::less<>>& layer_tables() {
  static std::map<std::string, Key, std::less<>> tables;
  return tables;
}

namespace types {

using Kind = Type::Kind;

Type any() {
  return {};
}

Type boolean() {
  return {.kind = Kind::boolean};
}

Type integer(int64_t least, int64_t most) {
  return {.kind = Kind::integer,
          .least = static_cast<double>(least),
          .most = static_cast<double>(most)};
}

Type size() {
  return integer(1, limits::size);
}

Type number() {
  return {.kind = Kind::number};
}

Type non_negative() {
  return {.kind = Kind::number, .least = 0};
}

Type positive() {
  return {.kind = Kind::number, .least = 0, .least_excluded = true};
}

Type fraction() {
  return {.kind = Kind::number, .least = 0, .most = 1};
}

Type proper_fraction() {
  return {.kind = Kind::number, .least = 0, .most = 1, .most_excluded = true};
}

Type text() {
  return {.kind = Kind::text};
}

Type name() {
  return {.kind = Kind::name};
}

Type choice(std::vector<std::string> choices) {
  return {.kind = Kind::choice, .choices = std::move(choices)};
}

Type list(Type element, int64_t fewest, int64_t most) {
  Type type = integer(fewest, most);
  type.kind = Kind::list;
  type.element = std::make_shared<const Type>(std::move(element));
  return type;
}

Type one_or_list(Type element, int64_t most) {
  Type type = list(std::move(element), 1, most);
  type.bare_element = true;
  return type;
}

Type map(Type element) {
  return {.kind = Kind::map, .element = std::make_shared<const Type>(std::move(element))};
}

Type table(std::vector<Key> keys, std::string shorthand) {
  return {.kind = Kind::table, .keys = std::move(keys), .shorthand = std::move(shorthand)};
}

Type layers() {
  return list({.kind = Kind::layer}, 1, limits::layers);
}

Key key(std::string name, Type type, std::string help, const std::string& fallback) {
  Key key{std::move(name), std::make_shared<const Type>(std::move(type)), std::move(help)};
  key.has_default = !fallback.empty();
  if (key.has_default) {
    key.fallback = check(*parse_yaml(fallback, "a default", SourceKind::flag), *key.type, {});
  }
  key.fallback.type = key.type.get();
  return key;
}

Key required(std::string name, Type type, std::string help) {
  Key result = key(std::move(name), std::move(type), std::move(help));
  result.required = true;
  return result;
}

}  // namespace types
}  // namespace stepgraph
