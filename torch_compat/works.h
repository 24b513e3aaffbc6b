// Stand-ins for the Work that a call of torch.distributed returns.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace stepgraph {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

/// One that has ended with these tensors, or that the current stream has waited for. A receive has
/// a `source`.
WorkPointer ended(std::vector<at::Tensor> tensors, std::optional<int> source = {});

/// One that waits for all of these. Some may be null.
WorkPointer all_of(std::vector<WorkPointer> works);

/// What its holder is about to do with a Work.
enum class Demand : uint8_t {
  wait,
  future,  ///< which it may wait for where nobody sees
  other,   ///< such as to poll it, or to wait for a limited time
};

/// One for a call that need not have begun. For each use `resolve` gives the Work to use, or null
/// for a wait that it will see to itself.
WorkPointer put_off(std::function<WorkPointer(Demand)> resolve);
bool is_put_off(const c10d::Work& work);

}  // namespace stepgraph
