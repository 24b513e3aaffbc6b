// The text form of a fused call's loops, which docs/fusion.md describes and parse.cpp reads.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/graphs/program/loop.h"
#include "stepgraph/graphs/program/text.h"

namespace stepgraph::loops {
namespace {

std::string text_of(const Instruction& instruction) {
  std::string text = fmt::format("{}.{}", info(instruction.op).name, name_of(instruction.type));
  if (instruction.op == Op::constant) return text + fmt::format("({})", instruction.number);
  if (instruction.arguments.empty()) return text;
  return text + fmt::format("(v{})", fmt::join(instruction.arguments, ",v"));
}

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

}  // namespace stepgraph::loops
