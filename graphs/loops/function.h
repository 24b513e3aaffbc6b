#pragma once

#include <string>

#include "stepgraph/graphs/loops/chain.h"
#include "stepgraph/graphs/loops/tiling.h"

namespace stepgraph::loops {

/// The body of a device function that runs a sound loop's share for one block. It has `block`, and
/// `operands`: the address of each access's first element. It calls `wait` before it touches what
/// earlier kernels write. In a chain it has instead its `multiplier`, which has begun, and calls
/// `look_ahead` once its own loads are under way.
std::string function_body(const Loop& loop, const Tiling& tiling, const Link& link);

}  // namespace stepgraph::loops
