// The passes that give small matmuls to generated kernels, in the order in which they run.
// docs/matmuls.md says what each is for.
#pragma once

#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph {

/// Makes a loop of each matmul that is faster so, with the loop that takes its result.
Program form_matmuls(Program program, const Target& target, bool keep_scopes);

/// Joins matmuls and loops whose rows need only the same rows of each other.
Program form_chains(Program program, const Target& target);

/// Lets the loops that make an update's gradients do that update.
Program fold_updates(Program program, const Target& target);

/// Launches matmuls that wait for the same call, and are needed by the same, together.
Program group_matmuls(Program program, const Target& target);

}  // namespace stepgraph
