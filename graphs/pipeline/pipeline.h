// The order of the passes.
#pragma once

#include <string>
#include <vector>

#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph {

/// The passes that these options run, in order.
std::vector<std::string> pass_names(const PassOptions& options);

/// Runs the passes in order, and the verifier after each.
Program run_passes(Program program, const PassOptions& options);

}  // namespace stepgraph
