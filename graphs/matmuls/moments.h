// Batch norm sums each element less a typical one of its channel, so that the variance does not
// cancel. A convolution's epilogue cannot know that one yet. For bf16 it need not: where the
// variance would cancel, the elements share their exponent, and a band's sums of them and of their
// squares are exact in float32, as are a constant channel's over 256 bands. So the shift can come
// off the totals, in float64:
//
//   Σ(x - c) = Σx - n c          Σ(x - c)² = Σx² - 2 c Σx + n c²
#pragma once

#include <optional>

#include "stepgraph/graphs/matmuls/autotune.h"

namespace stepgraph::matmuls {

struct Unshifted {
  Loop sums;  ///< in place of the entry, and only within a staged loop
  /// Changes the loop that adds up the partial sums, which several norms may share.
  std::function<void(Rewriter&)> follow_up;
};

/// Nothing unless the entry makes such sums.
std::optional<Unshifted> without_shift(const Rewriter& rewriter, int entry);

}  // namespace stepgraph::matmuls
