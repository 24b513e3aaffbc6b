#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/program/program.h"
#include "stepgraph/graphs/record/call.h"

namespace stepgraph {

/// Tells where calls come from. A backward call gets the Scope of its forward call.
class Origins {
 public:
  /// A node with only the operator and the origin set. Call it once for each call, in order.
  Node locate(const Call& call);

 private:
  struct Origin {
    std::string scope;
    std::string source;
  };

  std::unordered_map<uint64_t, Origin> forward_;  // by autograd's sequence number
  Origin last_backward_;
};

/// Where a value has two users, autograd adds their gradients while the second is still its current
/// node. This gives such a sum the scope that reads it, so that the two users stay independent.
void attribute_gradient_sums(Program& program);

}  // namespace stepgraph
