// Loops as calls of a Program: `stepgraph::loops_(written, read, code)`. docs/fusion.md describes
// the code.
#pragma once

#include <string_view>
#include <vector>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::loops {

inline constexpr std::string_view loops_op = "stepgraph::loops_";

/// One launch for loops that are independent of each other, or a chain. It stands where `origin`
/// came from.
Node make_call(const std::vector<Loop>& loops, const Node& origin);

/// The accesses take the views in order. Throws InputError for code that does not fit them.
std::vector<Loop> parse_loops(std::string_view code, const std::vector<View>& written,
                              const std::vector<View>& read);

/// None for another kind of call.
std::vector<Loop> loops_of(const Node& node);

/// The loop of a call that has just one.
std::optional<Loop> single_loop(const Node& node);

/// Whether any of a program's loops has such an instruction. It is quicker than parsing them.
bool mentions(const Program& program, Op op);

/// A loop's instructions, without its sizes and views.
std::string instructions_of(const Loop& loop);

}  // namespace stepgraph::loops
