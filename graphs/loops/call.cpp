#include "stepgraph/graphs/loops/call.h"

#include <charconv>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/support/error.h"

namespace stepgraph::loops {
namespace {

std::string text_of(const Instruction& instruction) {
  std::string text = fmt::format("{}.{}", info(instruction.op).name, name_of(instruction.type));
  if (instruction.op == Op::constant) return text + fmt::format("({})", instruction.number);
  if (instruction.arguments.empty()) return text;
  return text + fmt::format("(v{})", fmt::join(instruction.arguments, ",v"));
}

// Cuts off and returns the text before the first `separator`, or all of it.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), head.size() + 1));
  return head;
}

class Parser {
 public:
  Parser(const std::vector<View>& written, const std::vector<View>& read)
      : written_(written), read_(read) {}

  Loop parse(std::string_view text) {
    Loop loop;
    word_ = take_until(text, ' ');
    std::string_view sizes = word_;
    loop.elements = number<int64_t>(take_until(sizes, 'x'));
    if (!sizes.empty()) loop.columns = number<int64_t>(sizes);
    expect(loop.elements >= 0 && loop.columns >= 0);
    if (loop.columns > 0) {
      expect(!__builtin_mul_overflow(loop.elements, loop.columns, &loop.elements));
    }
    while (!text.empty()) {
      word_ = take_until(text, ' ');
      if (parse_setting(word_, loop)) continue;
      Instruction instruction = parse_instruction(word_, loop);
      (is_effect(instruction.op) ? loop.effects : loop.values).push_back(std::move(instruction));
    }
    return loop;
  }

 private:
  void expect(bool holds) const {
    if (!holds) throw InputError(fmt::format("A loop's code is malformed at \"{}\".", word_));
  }

  template <typename T>
  T number(std::string_view text) const {
    T value{};
    const char* end = std::to_address(text.end());
    const auto [stop, error] = std::from_chars(std::to_address(text.begin()), end, value);
    expect(error == std::errc() && stop == end);
    return value;
  }

  bool parse_setting(std::string_view text, Loop& loop) const {
    if (text == "follows" || text == "early") {
      (text == "follows" ? loop.follows : loop.early) = true;
      return true;
    }
    if (take_until(text, '(') != "tile") return false;
    text = take_until(text, ')');
    for (int* size : {&loop.tile.rows, &loop.tile.columns, &loop.tile.across, &loop.tile.splits}) {
      *size = number<int>(take_until(text, ','));
      expect(*size > 0);
    }
    return true;
  }

  Instruction parse_instruction(std::string_view text, const Loop& loop) {
    if (text.find('=') != std::string_view::npos) take_until(text, '=');
    const std::optional<Op> op = op_named(take_until(text, '.'));
    const std::optional<DType> type = dtype_named(take_until(text, '('));
    expect(op && type);
    Instruction instruction{*op, *type};
    text = take_until(text, ')');
    if (op == Op::constant) instruction.number = number<double>(text);
    while (op != Op::constant && !text.empty()) {
      take_until(text, 'v');
      instruction.arguments.push_back(number<int>(take_until(text, ',')));
      expect(static_cast<size_t>(instruction.arguments.back()) < loop.values.size());
    }
    if (!has_view(*op)) return instruction;
    const std::vector<View>& views = is_effect(*op) ? written_ : read_;
    size_t& next = is_effect(*op) ? next_written_ : next_read_;
    expect(next < views.size());
    instruction.view = views[next++];
    instruction.view.written = false;
    if (is_element_access(*op)) instruction.view = coalesced(instruction.view);
    expect(!is_element_access(*op) || instruction.view.numel() == loop.elements);
    return instruction;
  }

  const std::vector<View>& written_;
  const std::vector<View>& read_;
  size_t next_written_ = 0;
  size_t next_read_ = 0;
  std::string_view word_;
};

}  // namespace

std::string instructions_of(const Loop& loop) {
  std::string text;
  for (size_t i = 0; i < loop.values.size(); ++i) {
    text += fmt::format(" v{}={}", i, text_of(loop.values[i]));
  }
  for (const Instruction& effect : loop.effects) text += " " + text_of(effect);
  return text;
}

Node make_call(const std::vector<Loop>& loops, const Node& origin) {
  Argument::List written;
  Argument::List read;
  std::string code;
  for (const Loop& loop : loops) {
    if (!code.empty()) code += ';';
    code += loop.columns > 0 ? fmt::format("{}x{}", loop.elements / loop.columns, loop.columns)
                             : std::to_string(loop.elements);
    if (const auto [rows, columns, across, splits] = loop.tile; rows > 0) {
      code += fmt::format(" tile({},{},{},{})", rows, columns, across, splits);
    }
    if (loop.follows) code += " follows";
    if (loop.early) code += " early";
    code += instructions_of(loop);
    loop.for_each_access([&](const Instruction& access) {
      View view = access.view;
      view.written = is_effect(access.op);
      (is_effect(access.op) ? written : read).push_back({std::move(view)});
    });
  }
  Node call{.op = std::string(loops_op),
            .arguments = {{std::move(written)}, {std::move(read)}, {std::move(code)}},
            .scope = origin.scope,
            .backward = origin.backward,
            .fence = origin.fence,
            .source = origin.source};
  call.take_in(origin);
  return call;
}

std::vector<Loop> parse_loops(std::string_view code, const std::vector<View>& written,
                              const std::vector<View>& read) {
  Parser parser(written, read);
  std::vector<Loop> loops;
  while (!code.empty()) loops.push_back(parser.parse(take_until(code, ';')));
  return loops;
}

std::vector<Loop> loops_of(const Node& node) {
  if (node.op != loops_op) return {};
  const auto* code = node.arguments.empty() ? nullptr : node.arguments.back().get<std::string>();
  if (code == nullptr) throw InputError("A call of loops needs their code as its last argument.");
  std::vector<View> written;
  std::vector<View> read;
  for_each_view(node.arguments,
                [&](const View& view) { (view.written ? written : read).push_back(view); });
  return parse_loops(*code, written, read);
}

bool mentions(const Program& program, Op op) {
  const std::string name = std::string(info(op).name) + '.';
  return std::ranges::any_of(program.nodes, [&](const Node& node) {
    return node.op == loops_op &&
           node.arguments.back().get<std::string>()->find(name) != std::string::npos;
  });
}

std::optional<Loop> single_loop(const Node& node) {
  std::vector<Loop> loops = loops_of(node);
  return loops.size() == 1 ? std::optional(std::move(loops[0])) : std::nullopt;
}

}  // namespace stepgraph::loops
