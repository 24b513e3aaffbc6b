#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "stepgraph/support/mapped.h"
#include "stepgraph/trainer/stepfile/syntax/node.h"
#include "stepgraph/trainer/stepfile/syntax/value.h"

namespace stepgraph {

/// One key of a table.
struct Key {
  std::string name;
  std::shared_ptr<const Type> type;
  std::string help;
  bool required = false;
  bool has_default = false;
  bool shared = false;  ///< many tables have it, so the schema defines it once
  Value fallback;
  std::vector<std::string> variants;  ///< the values of `type:` that it belongs to; empty for all

  Key only_for(std::vector<std::string> names) &&;
};

/// What may stand at one place of a step file. The parser and the schema both follow it.
struct Type {
  enum class Kind : uint8_t {
    any,
    boolean,
    integer,
    number,
    text,
    name,  ///< letters, digits, `_` and `-`
    choice,
    list,
    map,    ///< the user chooses the keys
    table,  ///< `keys` lists the keys
    layer,  ///< one of `layer_tables()`
  };

  Kind kind = Kind::any;

  // The range of a number, or of a list's length.
  double least = -std::numeric_limits<double>::infinity();
  double most = std::numeric_limits<double>::infinity();
  bool least_excluded = false;
  bool most_excluded = false;

  std::vector<std::string> choices;

  std::shared_ptr<const Type> element;
  bool bare_element = false;  ///< one element may stand for a list of it

  std::vector<Key> keys;
  std::string shorthand;  ///< the key whose value may stand for the whole table

  const Key* find(std::string_view key) const;
};

/// The words in which tables of keys are written.
namespace types {

Type any();
Type boolean();
Type integer(int64_t least, int64_t most);
/// The size of a dimension.
Type size();
Type number();
Type non_negative();
Type positive();
/// From 0 to 1.
Type fraction();
/// From 0 to just under 1.
Type proper_fraction();
Type text();
Type name();
Type choice(std::vector<std::string> choices);
Type list(Type element, int64_t fewest, int64_t most);
Type one_or_list(Type element, int64_t most);
Type map(Type element);
Type table(std::vector<Key> keys, std::string shorthand = {});
Type layers();

/// A choice among values that have a `name_of`.
template <typename Enum>
Type choice_of(const std::vector<Enum>& values) {
  return choice(mapped(values, [](Enum value) { return std::string(name_of(value)); }));
}

/// The value that a `choice_of(values)` names.
template <typename Enum>
Enum chosen(const Value& choice, const std::vector<Enum>& values) {
  return *std::ranges::find_if(values, [&](Enum value) { return name_of(value) == choice.text; });
}

/// An optional key. `fallback` is its default, as YAML.
Key key(std::string name, Type type, std::string help, const std::string& fallback = {});
Key required(std::string name, Type type, std::string help);

}  // namespace types

/// The options of each kind of layer. The layers fill it as the library loads.
std::map<std::string, Key, std::less<>>& layer_tables();

/// Throws InputError unless `node`, which stands at `where`, is of that type.
Value check(const YamlNode& node, const Type& type, const Location& where);

/// Throws InputError for a key of `table` that belongs to other variants only.
void check_variant(const Value& table, const std::string& variant);

/// The tree with one `--set` argument applied.
YamlPtr apply_override(const YamlPtr& root, const Type& type, const std::string& argument);

std::string json_schema(const Type& root, const std::string& title);

/// A scalar, or a list of them, as text that does not depend on how it was written.
std::string text_of(const Value& value, const Type& type);

/// Each value that is not at its default, by its dotted path.
std::map<std::string, std::string> flatten(const Value& table);

}  // namespace stepgraph
