// The collectives that sharding is made of, be they a Communicator's or torch.distributed's.
#pragma once

#include "stepgraph/graphs/program/program.h"

namespace stepgraph {

/// A collective that writes more than it reads, as an all-gather does.
bool is_gather(const Node& node);
/// A collective that leaves each rank with less than it gave, as a reduce-scatter does.
bool is_scatter(const Node& node);

}  // namespace stepgraph
