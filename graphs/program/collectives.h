// What the compiler knows of a collective, be it a Communicator's or one of torch.distributed.
#pragma once

#include "stepgraph/graphs/program/program.h"

namespace stepgraph {

/// Whether it is torch's, and its number.
using CommunicatorKey = std::pair<bool, int64_t>;

/// Nothing for a gate, which stands behind all communicators, or for a call that is no collective.
std::optional<CommunicatorKey> communicator_of(const Node& node);

/// A collective that writes more than it reads, as an all-gather does.
bool is_gather(const Node& node);
/// A collective that leaves each rank with less than it gave, as a reduce-scatter does.
bool is_scatter(const Node& node);

}  // namespace stepgraph
