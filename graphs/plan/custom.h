#pragma once

#include <vector>

#include "stepgraph/graphs/plan/schedule.h"

namespace stepgraph {

/// Adds the orderings to `before`, the program's dependencies, and sorts both so that each node
/// still follows all that it waits for.
void apply_orderings(Program& program, Edges& before, const std::vector<Ordering>& orderings,
                     Schedule& schedule);

/// Adds the named streams to the schedule, and moves the placed nodes to them.
void apply_placements(const Program& program, const StreamOptions& options, Schedule& schedule);

}  // namespace stepgraph
