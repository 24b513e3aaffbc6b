// The sums within a loop, whose terms may be added in another order.
#pragma once

#include <vector>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::matmuls {

/// How often each value is an argument.
std::vector<int> uses_of(const loops::Loop& loop);

/// For each value, the last one of the sum that it is a term of, if nothing else uses it on the
/// way.
std::vector<int> sums_of(const loops::Loop& loop);

}  // namespace stepgraph::matmuls
