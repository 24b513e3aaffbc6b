#pragma once

#include <string>

#include "stepgraph/graphs/loops/tiling.h"

namespace stepgraph::loops {

/// The body of a device function that runs a sound loop's share for one block. It has `block`, and
/// `operands`: the address of each access's first element.
std::string function_body(const Loop& loop, const Tiling& tiling);

}  // namespace stepgraph::loops
