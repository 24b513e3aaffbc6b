#pragma once

#include "stepgraph/torch_compat/distributed.h"

namespace stepgraph {

/// Runs it, and waits for it. Over Gloo, a failure is a CollectiveError that names the step, the
/// collective and the ranks that never came.
void run_and_wait(const StockCollective& collective);

}  // namespace stepgraph
