// The same work with its elements counted in another way, so that two loops can become one.
#pragma once

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::loops {

/// The counts at which `whole` reaches the elements of `part`, if both began at one offset.
std::optional<View> counts_in(const View& whole, const View& part);

/// The loop as it takes its elements at the counts in `order`, which has each once. Nothing if that
/// tears a row apart.
std::optional<Loop> reordered(Loop loop, const View& order);

/// Unrolls a loop whose elements come as `pieces` runs of `inner`, again and again. Each element of
/// the result does the work of one in each run, as for both halves of a rotary embedding. The runs
/// have to be whole rows, or together make up a row.
std::optional<Loop> unrolled(const Loop& loop, int64_t pieces, int64_t inner);

}  // namespace stepgraph::loops
