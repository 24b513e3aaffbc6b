// Copies of a step's state that are kept on the host while it compiles.
#pragma once

#include <ATen/core/Tensor.h>

namespace stepgraph {

/// As `to.copy_(from)`. Between a GPU and the host, large ones go through pinned memory, which all
/// of the CPU's threads fill or empty. CUDA would use one.
void copy_into(const at::Tensor& to, const at::Tensor& from);

at::Tensor copy_on(c10::Device device, const at::Tensor& tensor);

/// The same, only to be read. Zeros on a GPU, such as a new optimizer's moments, stay there as one.
at::Tensor snapshot_on(c10::Device device, const at::Tensor& tensor);

}  // namespace stepgraph
