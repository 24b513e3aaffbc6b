#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/mark.h>
#include <yaml-cpp/parser.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/stepfile/syntax/encoding.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"
#include "stepgraph/trainer/stepfile/syntax/node.h"

namespace stepgraph {
namespace {

// Builds from the parser's events, because its own tree hides repeated keys and what aliases cost.
class TreeBuilder : public YAML::EventHandler {
 public:
  TreeBuilder(const std::string& source, SourceKind kind)
      : source_(std::make_shared<const std::string>(source)), kind_(kind) {}

  YamlPtr root() const { return root_ ? root_ : make(YamlNode::Kind::null, YAML::Mark()); }

  Location where(const YAML::Mark& mark) const { return {*source_, line_of(mark)}; }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    count(1, mark);
    add({make(YamlNode::Kind::null, mark), 1, 0}, anchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    check_tag(tag, mark);
    if (std::ssize(value) > limits::text_bytes) {
      fail(mark, fmt::format("a key or value may be at most {} bytes long. Is this a step file?",
                             limits::text_bytes));
    }
    const std::shared_ptr<YamlNode> node = make(YamlNode::Kind::scalar, mark);
    node->text = value;
    count(1, mark);
    add({node, 1, 0}, anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) {
      fail(mark, "this alias lies inside its own anchor, so it would never end. Remove it.");
    }
    count(found->second.values, mark);
    check_depth(found->second.depth, mark);
    add(found->second, YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(YamlNode::Kind::list, mark, tag, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(YamlNode::Kind::map, mark, tag, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Done {
    YamlPtr node;
    int64_t values = 0;  ///< with aliases expanded
    int depth = 0;
  };

  struct Open {
    std::shared_ptr<YamlNode> node;
    YAML::anchor_t anchor = YAML::NullAnchor;
    int64_t values_before = 0;
    int depth = 0;
    YamlPtr key;  ///< waiting for its value
    std::unordered_map<std::string, int> key_lines;
    std::vector<YamlPtr> merged;
  };

  int line_of(const YAML::Mark& mark) const {
    return kind_ == SourceKind::file ? mark.line + 1 : 0;
  }

  std::shared_ptr<YamlNode> make(YamlNode::Kind kind, const YAML::Mark& mark) const {
    return std::make_shared<YamlNode>(
        YamlNode{.kind = kind, .source = source_, .line = line_of(mark)});
  }

  [[noreturn]] void fail(const YAML::Mark& mark, const std::string& message) const {
    throw InputError(where(mark), message);
  }

  std::string path() const {
    std::string path;
    for (const Open& open : open_) {
      if (open.node->kind == YamlNode::Kind::list) {
        path = join_path(path, std::to_string(open.node->items.size()));
      } else if (open.key) {
        path = join_path(path, open.key->text);
      }
    }
    return path;
  }

  void check_tag(const std::string& tag, const YAML::Mark& mark) const {
    if (tag.size() > 1 && !tag.starts_with("tag:yaml.org,2002:")) {
      fail(mark, fmt::format("step files have no tags. Remove \"{}\".", tag));
    }
  }

  void check_depth(int more, const YAML::Mark& mark) const {
    if (std::ssize(open_) + more > limits::nesting) {
      fail(mark, fmt::format("lists and maps may nest at most {} deep. Flatten some of them.",
                             limits::nesting));
    }
  }

  void count(int64_t values, const YAML::Mark& mark) {
    values_ += values;
    if (values_ > limits::values) {
      fail(mark, fmt::format("with its aliases expanded, the file passes the limit of {} values. "
                             "Use `repeat` for layers that recur.",
                             limits::values));
    }
  }

  void open(YamlNode::Kind kind, const YAML::Mark& mark, const std::string& tag,
            YAML::anchor_t anchor) {
    check_tag(tag, mark);
    check_depth(1, mark);
    open_.push_back({.node = make(kind, mark), .anchor = anchor, .values_before = values_});
    count(1, mark);
  }

  void close() {
    Open open = std::move(open_.back());
    open_.pop_back();
    for (const YamlPtr& map : open.merged) {
      for (const YamlNode::Entry& entry : map->entries) {
        if (open.key_lines.emplace(entry.key->text, 0).second) open.node->entries.push_back(entry);
      }
    }
    add({open.node, values_ - open.values_before, open.depth + 1}, open.anchor);
  }

  void add(const Done& done, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = done;
    if (open_.empty()) {
      set_root(done.node);
      return;
    }
    Open& parent = open_.back();
    parent.depth = std::max(parent.depth, done.depth);
    if (parent.node->kind == YamlNode::Kind::list) {
      parent.node->items.push_back(done.node);
    } else if (!parent.key) {
      set_key(parent, done.node);
    } else {
      set_value(parent, done.node);
    }
  }

  void set_root(const YamlPtr& node) {
    if (node->kind == YamlNode::Kind::null) return;
    if (root_) {
      throw InputError(node->where(),
                       "a second YAML document starts here. A step file is one "
                       "document: remove the `---`, or fix the indentation.");
    }
    root_ = node;
  }

  void set_key(Open& map, const YamlPtr& key) const {
    if (key->kind != YamlNode::Kind::scalar) {
      throw InputError(key->where(path()),
                       "expected a key, such as `name: value`. Look for a "
                       "stray comma, bracket or colon.");
    }
    const auto [first, is_new] = map.key_lines.emplace(key->text, key->line);
    if (!is_new) {
      const std::string lines = kind_ == SourceKind::file ? fmt::format(", on line {} and line {}",
                                                                        first->second, key->line)
                                                          : "";
      throw InputError(key->where(join_path(path(), key->text)),
                       fmt::format("this key is given twice{}. Keep one.", lines));
    }
    map.key = key;
  }

  void set_value(Open& map, const YamlPtr& value) const {
    if (map.key->text == "<<") {
      map.merged = value->kind == YamlNode::Kind::list ? value->items : std::vector{value};
      const auto is_map = [](const YamlPtr& node) { return node->kind == YamlNode::Kind::map; };
      if (!std::ranges::all_of(map.merged, is_map)) {
        throw InputError(map.key->where(path()), "only maps can be merged, as in `<<: *defaults`.");
      }
    } else {
      map.node->entries.push_back({map.key, value});
    }
    map.key = nullptr;
  }

  std::shared_ptr<const std::string> source_;
  SourceKind kind_;
  YamlPtr root_;
  std::vector<Open> open_;
  std::unordered_map<YAML::anchor_t, Done> anchors_;
  int64_t values_ = 0;
};

constexpr std::string_view no_break_space = "\xC2\xA0";

// Throws for the first line up to `last_line` that has a fault that is hard to see.
// Brackets may hold tabs, so a tab is the suspect only once the parser has `failed`.
void check_lines(const std::string& text, const std::string& source, int last_line, bool failed) {
  std::istringstream lines(text);
  std::string line;
  for (int number = 1; number <= last_line && std::getline(lines, line); ++number) {
    const size_t content = line.find_first_not_of(" \t\xC2\xA0");
    if (content == std::string::npos || line[content] == '#') continue;
    const size_t blank = line.find(no_break_space);
    if (blank < content || (blank < line.find_first_of("#\"'") &&
                            (line[blank - 1] == ':' || line[blank - 1] == '-'))) {
      throw InputError({source, number},
                       "this line has no-break spaces, as in text copied from a "
                       "web page. Use plain spaces.");
    }
    if (failed && line.find('\t') < content) {
      throw InputError({source, number},
                       "this line is indented with a tab, which YAML does not "
                       "allow. Use spaces.");
    }
    if (failed && line.starts_with("```")) {
      throw InputError({source, number}, "this is a Markdown fence, not YAML. Remove the line.");
    }
  }
}

}  // namespace

YamlPtr parse_yaml(const std::string& text, const std::string& source, SourceKind kind) {
  const bool has_lines = kind == SourceKind::file;
  if (has_lines) check_lines(text, source, limits::file_bytes, false);
  TreeBuilder builder(source, kind);
  try {
    // yaml-cpp overlooks an unclosed quote when the text ends in a line break.
    std::istringstream stream(text.substr(0, text.find_last_not_of(" \t\n") + 1));
    YAML::Parser parser(stream);
    // The parser finds endless empty documents at a stray comma, so do not ask it for all of them.
    constexpr int most_documents = 4;
    for (int i = 0; parser.HandleNextDocument(builder); ++i) {
      if (i == most_documents) {
        throw InputError({source}, "this is not one YAML document. Look for a stray `,` or `---`.");
      }
    }
  } catch (const YAML::Exception& error) {
    if (has_lines) check_lines(text, source, error.mark.line + 1, true);
    throw InputError(builder.where(error.mark),
                     fmt::format("this is not valid YAML: {}. Check the indentation, brackets and "
                                 "quotes here and above, and quote text that starts with * or &.",
                                 error.msg));
  }
  return builder.root();
}

std::string read_step_text(const std::filesystem::path& path) {
  const Location where{path.string()};
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    throw InputError(where, "this is a folder. Name a step file in it.");
  }
  std::ifstream stream(path, std::ios::binary);
  if (!stream) {
    throw InputError(
        where, fmt::format("cannot open the step file: {}. Check the path.", std::strerror(errno)));
  }
  std::string bytes;
  for (std::array<char, 4096> piece{}; stream && std::ssize(bytes) <= limits::file_bytes;) {
    stream.read(piece.data(), piece.size());
    bytes.append(piece.data(), stream.gcount());
  }
  if (std::ssize(bytes) > limits::file_bytes) {
    throw InputError(where, fmt::format("a step file may be at most {}. Use `repeat` for layers "
                                        "that recur, and keep data in files of its own.",
                                        format_bytes(limits::file_bytes)));
  }
  std::optional<std::string> text = plain_text(std::move(bytes), where);
  if (!text) throw InputError(where, "this is not a text file. A step file is YAML.");
  return std::move(*text);
}

}  // namespace stepgraph
