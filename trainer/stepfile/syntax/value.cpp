#include "stepgraph/trainer/stepfile/syntax/value.h"

#include <algorithm>

#include <fmt/format.h>

#include "stepgraph/support/mapped.h"
#include "stepgraph/trainer/stepfile/syntax/type.h"

namespace stepgraph {

const Value* Value::find(std::string_view name) const {
  const auto found = std::ranges::find(items, name, &Value::key);
  return found == items.end() ? nullptr : &*found;
}

const Value& Value::operator[](std::string_view name) const {
  if (const Value* given = find(name)) return *given;
  const Key* declared = type == nullptr ? nullptr : type->find(name);
  if (declared == nullptr) throw Error(fmt::format("no table declares the key \"{}\"", name));
  return declared->fallback;
}

const Location& Value::where_of(std::string_view name) const {
  const Value* given = find(name);
  return given == nullptr ? where : given->where;
}

std::vector<int64_t> Value::integers() const {
  return mapped(items, &Value::integer);
}

std::vector<std::string> Value::texts() const {
  return mapped(items, &Value::text);
}

}  // namespace stepgraph
