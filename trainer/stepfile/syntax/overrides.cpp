#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"
#include "stepgraph/trainer/stepfile/syntax/node.h"
#include "stepgraph/trainer/stepfile/syntax/type.h"

namespace stepgraph {
namespace {

using Kind = Type::Kind;

// Copies the nodes along the path, so that other uses of an anchor keep their value.
class Override {
 public:
  explicit Override(YamlPtr value) : value_(std::move(value)) {}

  YamlPtr apply(const YamlPtr& node, const Type& type, std::string_view path) const {
    if (path.empty()) return value_;
    if (type.kind == Kind::list) return apply_to_list(node, type, path);
    if (type.kind == Kind::table) return apply_to_table(node, type, path);
    if (type.kind == Kind::layer) return apply_to_layer(node, path);
    if (type.kind == Kind::map) {
      // Keys such as `bucket.0` hold dots, and nothing lies below them.
      const bool deeper = type.element->kind == Kind::table;
      const auto [head, rest] = deeper ? split(path) : std::pair{path, std::string_view()};
      return set(written_out(node, ""), head, *type.element, rest);
    }
    fail(fmt::format("cannot set \"{}\": what comes before it has no parts to set.", path));
  }

 private:
  static std::pair<std::string_view, std::string_view> split(std::string_view path) {
    const size_t dot = path.find('.');
    if (dot == std::string_view::npos) return {path, {}};
    return {path.substr(0, dot), path.substr(dot + 1)};
  }

  [[noreturn]] void fail(const std::string& message) const {
    throw InputError(value_->where(), message);
  }

  YamlNode make(YamlNode::Kind kind, std::string_view text = {}) const {
    return {.kind = kind, .source = value_->source, .text = std::string(text)};
  }

  static YamlPtr share(YamlNode node) { return std::make_shared<const YamlNode>(std::move(node)); }

  // `linear: 128` as `linear: {out: 128}`.
  YamlNode written_out(const YamlPtr& node, const std::string& shorthand) const {
    if (node->kind == YamlNode::Kind::map) return *node;
    if (node->kind == YamlNode::Kind::null) return make(YamlNode::Kind::map);
    if (shorthand.empty()) {
      throw InputError(node->where(), "expected keys with values here, as in {key: value}.");
    }
    YamlNode map{.kind = YamlNode::Kind::map, .source = node->source, .line = node->line};
    YamlNode key{
        .kind = YamlNode::Kind::scalar, .source = map.source, .line = map.line, .text = shorthand};
    map.entries.push_back({share(std::move(key)), node});
    return map;
  }

  YamlPtr set(YamlNode map, std::string_view key, const Type& type, std::string_view rest) const {
    const YamlPtr flag_key = share(make(YamlNode::Kind::scalar, key));
    auto entry = std::ranges::find_if(
        map.entries, [&](const YamlNode::Entry& candidate) { return candidate.key->text == key; });
    if (entry == map.entries.end()) {
      entry = map.entries.insert(entry, {flag_key, share(make(YamlNode::Kind::null))});
    }
    if (rest.empty()) entry->key = flag_key;
    entry->value = apply(entry->value, type, rest);
    if (entry->value->kind == YamlNode::Kind::null) map.entries.erase(entry);
    return share(std::move(map));
  }

  YamlPtr apply_to_table(const YamlPtr& node, const Type& type, std::string_view path) const {
    const auto [head, rest] = split(path);
    const Key* key = type.find(head);
    if (key == nullptr) {
      fail(fmt::format("unknown key \"{}\". {}", head,
                       suggest(head, mapped(type.keys, &Key::name))));
    }
    return set(written_out(node, type.shorthand), head, *key->type, rest);
  }

  YamlPtr apply_to_layer(const YamlPtr& node, std::string_view path) const {
    YamlNode layer = *node;
    if (node->kind == YamlNode::Kind::scalar) {
      layer.kind = YamlNode::Kind::map;
      layer.entries.push_back({node, share(make(YamlNode::Kind::null))});
    }
    if (layer.entries.size() != 1) return node;  // The check of the whole file will say why.
    const std::string kind = layer.entries[0].key->text;
    const auto table = layer_tables().find(kind);
    if (table == layer_tables().end()) return node;
    const auto [head, rest] = split(path);
    if (head != kind) {
      fail(fmt::format("that layer is a {0}, so \"{0}\" must stand where \"{1}\" does.", kind,
                       head));
    }
    return set(std::move(layer), head, *table->second.type, rest);
  }

  YamlPtr apply_to_list(const YamlPtr& node, const Type& type, std::string_view path) const {
    if (node->kind != YamlNode::Kind::list) {
      fail("the file has no list there. Set the whole list, as in key=[1, 2].");
    }
    const auto [head, rest] = split(path);
    const size_t index = parse_index(head).value_or(node->items.size());
    if (index >= node->items.size()) {
      fail(fmt::format("\"{}\" is no place in a list of {}. Give a number, counting from 0.", head,
                       node->items.size()));
    }
    YamlNode list = *node;
    list.items[index] = apply(list.items[index], *type.element, rest);
    std::erase_if(list.items, [&](const YamlPtr& item) {
      return item == value_ && item->kind == YamlNode::Kind::null;
    });
    return share(std::move(list));
  }

  YamlPtr value_;
};

}  // namespace

YamlPtr apply_override(const YamlPtr& root, const Type& type, const std::string& argument) {
  const std::string flag = "--set " + argument;
  const size_t equals = argument.find('=');
  const std::string path = argument.substr(0, equals);
  if (equals == std::string::npos || equals + 1 == argument.size() || path.empty() ||
      path.ends_with('.')) {
    throw InputError({flag}, "write KEY=VALUE, as in optimizer.lr=3e-4. KEY=null removes a key.");
  }
  if (std::ranges::count(path, '.') >= limits::nesting) {
    throw InputError({flag}, fmt::format("a key may have at most {} parts.", limits::nesting));
  }
  const YamlPtr value = parse_yaml(argument.substr(equals + 1), flag, SourceKind::flag);
  return Override(value).apply(root, type, path);
}

}  // namespace stepgraph
