// How far a replay's tensors are from those of a reference. Compiling, an executor's `verify` and
// the command all measure with this. They differ in their references, and so in their bounds.
#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/executor/common/comparison.h"
#include "stepgraph/executor/common/named_tensor.h"

namespace stepgraph {

/// How many elements are worked on at once, which bounds the temporaries.
inline constexpr int64_t chunk_size = int64_t{1} << 19;

/// The largest gap between neighbours, as a share of them.
double epsilon_of(at::ScalarType type);

/// One tensor as a run has left it, and as eager has. Only `actual` has to be on the device.
struct Pair {
  at::Tensor actual;
  at::Tensor expected;
  at::Tensor start;  ///< for a weight, whose change is what counts
  /// Its first moments, if they lie in memory as it does.
  at::Tensor actual_moment;
  at::Tensor expected_moment;
  double shrink = 1;  ///< what decoupled weight decay multiplies `start` by
};

/// L2 norms, by tensor.
struct Distances {
  std::vector<double> whole;
  std::vector<double> along;  ///< the part of it that makes the expected tensor longer or shorter
  std::vector<double> sizes;  ///< of the expected tensors
};

/// Equal infinities, and two NaNs, do not differ. A weight's error is without what storing it may
/// round away, and without what the error of its moment explains: Adam makes a full step of either
/// sign of a gradient near 0.
Distances distances_of(const std::vector<Pair>& pairs);

/// Each of `expected`, with its namesake in `actual`. Throws Error if that has none of its shape.
std::vector<NamedTensor> namesakes(const std::vector<NamedTensor>& actual,
                                   const std::vector<NamedTensor>& expected);

/// The relative L2 error of all `actual` together, against their namesakes.
Comparison compare(std::string what, const std::vector<NamedTensor>& actual,
                   const std::vector<NamedTensor>& expected, double bound);

}  // namespace stepgraph
