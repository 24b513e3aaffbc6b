// Loops as calls of a Program: `stepgraph::loops_(written, read, body)`.
#pragma once

#include <span>
#include <vector>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::loops {

/// One launch for loops that are independent of each other, or a chain. It stands where `origin`
/// came from.
Node make_call(std::vector<Loop> loops, const Node& origin);

/// The accesses take the views in order. Throws InputError if those do not fit.
std::vector<Loop> with_views(std::vector<Loop> body, std::span<const View> written,
                             std::span<const View> read);

/// With their views. None for another kind of call.
std::vector<Loop> loops_of(const Node& node);

/// The loop of a call that has just one.
std::optional<Loop> single_loop(const Node& node);

/// Whether any of a program's loops has such an instruction. `is` sees no views.
bool any_instruction(const Program& program, const std::function<bool(const Instruction&)>& is);
bool mentions(const Program& program, Op op);

}  // namespace stepgraph::loops
