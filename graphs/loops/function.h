#pragma once

#include <string>

#include "stepgraph/graphs/loops/chain.h"
#include "stepgraph/graphs/loops/tiling.h"

namespace stepgraph::loops {

/// The body of a device function that runs a sound loop's share for one block. It has `block`,
/// `operands`, the address of each access's first element, and `wait`, which it calls once, before
/// it touches what earlier work writes.
std::string function_body(const Loop& loop, const Tiling& tiling, const Link& link);

}  // namespace stepgraph::loops
