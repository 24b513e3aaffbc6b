// A step file's values as text that does not depend on how they were written.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/support/mapped.h"
#include "stepgraph/trainer/stepfile/syntax/type.h"

namespace stepgraph {
namespace {

using Kind = Type::Kind;
using Values = std::map<std::string, std::string>;

bool nests(const Type& type) {
  if (type.kind == Kind::list) return nests(*type.element);
  return type.kind == Kind::map || type.kind == Kind::table || type.kind == Kind::layer;
}

void add(const Value& value, const Type& type, const std::string& path, Values& values) {
  if (type.kind == Kind::any) return;
  if (!nests(type)) {
    values[path] = text_of(value, type);
  } else if (type.kind == Kind::layer) {
    values[path] = value.text;
    add(value, *value.type, join_path(path, value.text), values);
  } else if (type.kind == Kind::table) {
    for (const Value& item : value.items) {
      const Key& key = *type.find(item.key);
      const bool is_default = key.has_default && !nests(*key.type) &&
                              text_of(item, *key.type) == text_of(key.fallback, *key.type);
      if (!is_default) add(item, *key.type, join_path(path, item.key), values);
    }
  } else {
    for (size_t i = 0; i < value.items.size(); ++i) {
      const Value& item = value.items[i];
      const std::string name = type.kind == Kind::map ? item.key : std::to_string(i);
      add(item, *type.element, join_path(path, name), values);
    }
  }
}

}  // namespace

std::string text_of(const Value& value, const Type& type) {
  if (type.kind == Kind::boolean) return fmt::to_string(value.flag);
  if (type.kind == Kind::integer) return fmt::to_string(value.integer);
  if (type.kind == Kind::number) return fmt::to_string(value.number);
  if (type.kind != Kind::list) return value.text;
  const auto items =
      mapped(value.items, [&](const Value& item) { return text_of(item, *type.element); });
  if (type.bare_element && items.size() == 1) return items[0];
  return fmt::format("[{}]", fmt::join(items, ", "));
}

Values flatten(const Value& table) {
  Values values;
  add(table, *table.type, "", values);
  return values;
}

}  // namespace stepgraph
