#pragma once

#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/collectives/step.h"
#include "stepgraph/graphs/program/program.h"

namespace stepgraph {

// The ranks of each communicator in a step compile it together, and meet twice: before any
// collective runs, and before the first launch.

/// Throws CompileError on all ranks, naming the first difference, unless they have compiled the
/// same collectives and have the same replicated tensors.
void compare_collectives(const DryRun::Uses& uses, const Program& recorded, const Program& planned);

/// Waits until all ranks have their graphs.
void confirm_compiled(const DryRun::Uses& uses);

/// Ends the others' wait in either meeting, with this rank's error. It tells all communicators,
/// since the step may have failed before it used one.
void excuse_from_agreement(const std::string& error);
void withdraw_excuses();

/// Gives all ranks the first one's replicated tensors.
void start_from_first_rank(const DryRun::Uses& uses);

}  // namespace stepgraph
