#pragma once

#include <functional>
#include <iterator>
#include <sstream>
#include <string>

#include <fmt/ranges.h>

#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/graphs/program/verifier.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph::test {

using Rewrite = std::function<Program(Program)>;

inline std::string on_one_line(const std::string& text) {
  std::istringstream words(text);
  return fmt::format("{}",
                     fmt::join(std::vector(std::istream_iterator<std::string>(words), {}), " "));
}

/// The text of its calls, without what they stand for.
inline std::string calls_of(Program program) {
  verify_program(program, "The pass");
  std::string text;
  for (Node& node : program.nodes) {
    node.parts.clear();
    text += to_text(node) + "\n";
  }
  return text;
}

/// `calls` may break its lines anywhere.
inline void expect_calls(const Rewrite& pass, const Program& before, const std::string& calls) {
  const std::string actual = calls_of(pass(before));
  EXPECT_EQ(on_one_line(actual), on_one_line(calls)) << actual;
}

inline void expect_no_change(const Rewrite& pass, const Program& before) {
  expect_calls(pass, before, calls_of(before));
}

inline Rewrite pass_named(const std::string& name, const PassOptions& options = {}) {
  return [=](Program program) { return registered_passes().at(name)(std::move(program), options); };
}

inline const Rewrite lower_for_gpu = pass_named("loops");

/// The text's program, as the passes after "loops" get it.
inline Program lowered(const std::string& text) {
  return lower_for_gpu(pass_named("matmuls")(parse_program(text)));
}

}  // namespace stepgraph::test
