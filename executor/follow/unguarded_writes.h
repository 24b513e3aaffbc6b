#pragma once

#include <string_view>

#include "stepgraph/executor/follow/trace.h"

namespace stepgraph {

/// The first operator that changes state whatever the gates say, if there is one. The gradients
/// that an update reads are no state, nor are the buckets that they have travelled in.
std::string_view first_unguarded_write(const Trace& trace);

}  // namespace stepgraph
