// Torch keeps some conjugates, negations and zeros as a flag on the tensor, and not in its memory.
// A Program has no such flags, so calls do that work where a flagged tensor is read or written.
#pragma once

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/record/call.h"

namespace stepgraph {

bool is_lazy(const at::Tensor& tensor);

/// The same values, in memory. A tensor that is not lazy comes back as it is.
at::Tensor resolved(const at::Tensor& tensor);

/// Before the call runs. Returns whether it has been answered, and so must not run.
bool resolve_lazy_tensors(Call& call);

}  // namespace stepgraph
