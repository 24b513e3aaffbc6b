#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"
#include "stepgraph/trainer/stepfile/syntax/type.h"

namespace stepgraph {
namespace {

using Kind = Type::Kind;

bool contains(const std::vector<std::string>& words, const std::string& word) {
  return std::ranges::find(words, word) != words.end();
}

std::string describe_range(const Type& type) {
  if (std::isinf(type.least)) return "";
  if (std::isinf(type.most)) {
    return type.least_excluded ? fmt::format(" above {}", type.least)
                               : fmt::format(" of {} or more", type.least);
  }
  return fmt::format(" {} {} {} {}", type.least_excluded ? "above" : "from", type.least,
                     type.most_excluded ? "to just under" : "up to", type.most);
}

std::string describe(const Type& type) {
  switch (type.kind) {
    case Kind::boolean:
      return "true or false";
    case Kind::integer:
      if (type.least == type.most) return fmt::format("{}", type.least);
      return "a whole number" + describe_range(type);
    case Kind::number:
      return "a number" + describe_range(type);
    case Kind::name:
      return fmt::format("a name of at most {} letters, digits, _ and -", limits::name_bytes);
    case Kind::choice:
      return fmt::format("one of {}", fmt::join(type.choices, ", "));
    case Kind::list:
      return type.least == type.most
                 ? fmt::format("a list of {} items", type.least)
                 : fmt::format("a list of {} to {} items", type.least, type.most);
    case Kind::map:
    case Kind::table:
      return "keys with values, as in {key: value}";
    case Kind::layer:
      return "a layer, such as `relu` or `linear: 128`";
    default:
      return "text";
  }
}

std::string describe(const YamlNode& node) {
  constexpr size_t longest = 60;
  if (node.kind == YamlNode::Kind::null) return "nothing";
  if (node.kind == YamlNode::Kind::map) return "keys with values";
  if (node.kind == YamlNode::Kind::list) return fmt::format("a list of {}", node.items.size());
  return fmt::format("\"{}{}\"", node.text.substr(0, longest),
                     node.text.size() > longest ? "..." : "");
}

[[noreturn]] void mismatch(const YamlNode& node, const Type& type, const Location& where) {
  throw InputError(where, fmt::format("found {}. Write {}.", describe(node), describe(type)));
}

[[noreturn]] void unknown(std::string_view what, const std::string& word,
                          const std::vector<std::string>& choices, const Location& where) {
  const std::string advice =
      word.find(':') != std::string::npos ? "Put a space after the colon." : suggest(word, choices);
  throw InputError(where, fmt::format("unknown {} \"{}\". {}", what, word, advice));
}

// Not left to YAML, whose older version takes 1e-3 for text and 010 for eight.
template <typename Number>
std::optional<Number> parse_number(std::string text) {
  std::erase(text, '_');
  const char* end = text.data() + text.size();
  const bool has_plus = text.starts_with('+') && !text.starts_with("+-");
  Number number{};
  const auto [stop, error] = std::from_chars(text.data() + (has_plus ? 1 : 0), end, number);
  if (error != std::errc() || stop != end || !std::isfinite(number)) return std::nullopt;
  return number;
}

bool in_range(double number, const Type& type) {
  return (type.least_excluded ? number > type.least : number >= type.least) &&
         (type.most_excluded ? number < type.most : number <= type.most);
}

bool is_name(const std::string& text) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
  return !text.empty() && std::ssize(text) <= limits::name_bytes &&
         std::ranges::all_of(text, allowed);
}

bool read_boolean(const std::string& text, Value& value) {
  const std::string word = lower_case(text);
  value.flag = word == "true" || word == "yes" || word == "on";
  return value.flag || word == "false" || word == "no" || word == "off";
}

bool read_number(const std::string& text, const Type& type, Value& value) {
  const std::optional<double> number = parse_number<double>(text);
  if (!number || !in_range(*number, type)) return false;
  value.number = *number;
  if (type.kind == Kind::number) return true;
  if (const std::optional<int64_t> exact = parse_number<int64_t>(text)) {
    value.integer = *exact;
    return true;
  }
  constexpr double largest_exact = 0x1p53;
  if (std::abs(*number) > largest_exact || *number != std::floor(*number)) return false;
  value.integer = static_cast<int64_t>(*number);
  return true;
}

Value check_scalar(const YamlNode& node, const Type& type, const Location& where) {
  Value value{.where = where};
  bool fits = node.kind == YamlNode::Kind::scalar && !node.text.empty();
  if (fits && type.kind == Kind::boolean) {
    fits = read_boolean(node.text, value);
  } else if (fits && (type.kind == Kind::integer || type.kind == Kind::number)) {
    fits = read_number(node.text, type, value);
  } else if (fits) {
    if (type.kind == Kind::choice && !contains(type.choices, node.text))
      unknown("choice", node.text, type.choices, where);
    fits = type.kind != Kind::name || is_name(node.text);
    value.text = node.text;
  }
  if (!fits) mismatch(node, type, where);
  return value;
}

Value check_list(const YamlNode& node, const Type& type, const Location& where) {
  Value value{.where = where};
  if (node.kind != YamlNode::Kind::list && type.bare_element) {
    value.items.push_back(check(node, *type.element, where));
    return value;
  }
  if (node.kind != YamlNode::Kind::list ||
      !in_range(static_cast<double>(node.items.size()), type)) {
    mismatch(node, type, where);
  }
  value.items.reserve(node.items.size());
  for (const YamlPtr& item : node.items) {
    const std::string path = join_path(where.key, std::to_string(value.items.size()));
    value.items.push_back(check(*item, *type.element, item->where(path)));
  }
  return value;
}

Location where_of(const YamlNode::Entry& entry, const Location& outer) {
  return entry.key->where(join_path(outer.key, entry.key->text));
}

Value check_entry(const YamlNode::Entry& entry, const Type& type, const Location& outer) {
  Value value = check(*entry.value, type, where_of(entry, outer));
  value.key = entry.key->text;
  return value;
}

Value check_map(const YamlNode& node, const Type& type, const Location& where) {
  if (node.kind != YamlNode::Kind::map) mismatch(node, type, where);
  Value value{.where = where};
  for (const YamlNode::Entry& entry : node.entries) {
    value.items.push_back(check_entry(entry, *type.element, where));
  }
  return value;
}

Value check_table(const YamlNode& node, const Type& type, const Location& where) {
  Value value{.where = where, .type = &type};
  if (node.kind == YamlNode::Kind::scalar || node.kind == YamlNode::Kind::list) {
    if (type.shorthand.empty()) mismatch(node, type, where);
    value.items.push_back(check(node, *type.find(type.shorthand)->type, where));
    value.items.back().key = type.shorthand;
  }
  for (const YamlNode::Entry& entry : node.entries) {
    const Key* key = type.find(entry.key->text);
    if (key == nullptr)
      unknown("key", entry.key->text, mapped(type.keys, &Key::name), where_of(entry, where));
    value.items.push_back(check_entry(entry, *key->type, where));
  }
  for (const Key& key : type.keys) {
    if (key.required && value.find(key.name) == nullptr) {
      throw InputError(where,
                       fmt::format("the key \"{}\" is missing. Add it: {}", key.name, key.help));
    }
  }
  if (const Value* variant = value.find("type")) check_variant(value, variant->text);
  return value;
}

Value check_layer(const YamlNode& node, const Type& type, const Location& where) {
  if (node.entries.size() > 1) {
    throw InputError(where_of(node.entries[1], where),
                     "a layer has one key, its kind. Put its options under that, as in "
                     "`- linear: {out: 128, name: hidden}`, or start a new layer with `-`.");
  }
  const bool bare = node.kind == YamlNode::Kind::scalar;
  if (!bare && node.entries.empty()) mismatch(node, type, where);
  const std::string& kind = bare ? node.text : node.entries[0].key->text;
  const auto found = layer_tables().find(kind);
  if (found == layer_tables().end()) {
    std::vector<std::string> kinds;
    for (const auto& [name, table] : layer_tables()) kinds.push_back(name);
    unknown("layer", kind, kinds, where);
  }
  const Type& options = *found->second.type;
  Value value = bare ? check_table({}, options, node.where(join_path(where.key, kind)))
                     : check_entry(node.entries[0], options, where);
  value.text = kind;
  return value;
}

}  // namespace

Value check(const YamlNode& node, const Type& type, const Location& where) {
  switch (type.kind) {
    case Kind::any:
      return {.where = where};
    case Kind::list:
      return check_list(node, type, where);
    case Kind::map:
      return check_map(node, type, where);
    case Kind::table:
      return check_table(node, type, where);
    case Kind::layer:
      return check_layer(node, type, where);
    default:
      return check_scalar(node, type, where);
  }
}

void check_variant(const Value& table, const std::string& variant) {
  for (const Value& item : table.items) {
    const std::vector<std::string>& variants = table.type->find(item.key)->variants;
    if (!variants.empty() && !contains(variants, variant)) {
      throw InputError(item.where, fmt::format("this key is for {}, not for {}. Remove it.",
                                               fmt::join(variants, " and "), variant));
    }
  }
}

}  // namespace stepgraph
