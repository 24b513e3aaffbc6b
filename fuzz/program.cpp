// A program in its text form, with the code of its loops.
#include <algorithm>

#include "fuzz.h"
#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/graphs/program/verifier.h"

namespace stepgraph::fuzz {
namespace {

// A program has every buffer up to its highest number, and millions of them take seconds.
bool has_high_buffer(std::string_view text) {
  for (size_t at = 0; (at = text.find('%', at)) != std::string_view::npos; ++at) {
    const int64_t id = std::strtoll(std::string(text.substr(at + 1, 32)).c_str(), nullptr, 10);
    if (id >= 1000 && id < 1 << 24) return true;
  }
  return false;
}

void fuzz_loops(const Node& node) {
  const auto found = unless_refused([&] { return loops::loops_of(node); });
  if (!found || found->empty()) return;
  const Node call = loops::make_call(*found, {});
  require(to_text(loops::make_call(loops::loops_of(call), {})) == to_text(call),
          "loops that are printed and parsed stay the same");
}

void run(std::string_view input) {
  if (has_high_buffer(input)) return;
  const auto program = unless_refused([&] { return parse_program(input); });
  if (!program) return;
  const std::string text = to_text(*program);
  require(to_text(parse_program(text)) == text,
          "a program that is printed and parsed stays the same");
  unless_refused<CompileError>([&] {
    verify_program(*program, "The input");
    return true;
  });
  std::ranges::for_each(program->nodes, fuzz_loops);
}

}  // namespace
}  // namespace stepgraph::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  stepgraph::fuzz::run(stepgraph::fuzz::as_text(data, size));
  return 0;
}
