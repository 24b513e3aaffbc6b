// The text form of a fused call's loops, which docs/fusion.md describes.
#include <charconv>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/graphs/program/loop.h"
#include "stepgraph/graphs/program/text.h"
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

class BodyParser {
 public:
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
    return instruction;
  }

  std::string_view word_;
};

}  // namespace

std::string to_text(const Loop& loop) {
  std::string text = loop.columns > 0 ? fmt::format("{}x{}", loop.rows(), loop.columns)
                                      : std::to_string(loop.elements);
  if (const auto [rows, columns, across, splits] = loop.tile; rows > 0) {
    text += fmt::format(" tile({},{},{},{})", rows, columns, across, splits);
  }
  if (loop.follows) text += " follows";
  if (loop.early) text += " early";
  for (size_t i = 0; i < loop.values.size(); ++i) {
    text += fmt::format(" v{}={}", i, text_of(loop.values[i]));
  }
  for (const Instruction& effect : loop.effects) text += " " + text_of(effect);
  return text;
}

LoopBody parse_body(std::string_view text) {
  std::vector<Loop> loops;
  while (!text.empty()) loops.push_back(BodyParser().parse(take_until(text, ';')));
  return std::make_shared<const std::vector<Loop>>(std::move(loops));
}

}  // namespace stepgraph::loops
