// Takes a tensor's memory away for a while, though autograd has saved the tensor. These are calls
// of operators, so a recorded or followed step gets a temporary for each lifetime.
#pragma once

#include <ATen/core/Tensor.h>

namespace stepgraph {

/// For a tensor that the step has made, and that fills its storage. Its views lose their memory
/// too.
void free_storage(const at::Tensor& tensor);
/// Gives such a tensor new memory, which holds nothing yet.
void allocate_storage(const at::Tensor& tensor);

}  // namespace stepgraph
