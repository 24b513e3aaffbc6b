// The part of DistributedDataParallel that is written in C++, as far as a proof has to see it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace c10d {
class Reducer;
}

namespace stepgraph {

/// A reducer is at rest between two iterations, once its buckets are final and all that it does is
/// to send every gradient through them. Each iteration then leaves it as it was, but for its log.
///
/// Two equal results mean that it would do the same again. Empty unless it is at rest.
std::string resting_state_of(const c10d::Reducer& reducer);

/// Its parameters and its buckets.
std::vector<at::Tensor> tensors_of(const c10d::Reducer& reducer);
/// Those on its parameters, as `gradient_hook_of` gives them.
std::vector<uintptr_t> hooks_of(const c10d::Reducer& reducer);

}  // namespace stepgraph
