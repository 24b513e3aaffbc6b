// A call that is a matmul at heart, and the loop that does the same.
#pragma once

#include <optional>
#include <vector>

#include "stepgraph/graphs/loops/product.h"
#include "stepgraph/graphs/matmuls/autotune.h"

namespace stepgraph::matmuls {

struct Multiplication {
  /// Of a matmul of cuBLASLt's.
  static Multiplication of_matmul(const Node& call);
  /// Of that, an FP8 or a grouped one, a convolution or its input's gradient. A convolution may add
  /// a buffer to the program, for a copy of its weight.
  static std::optional<Multiplication> of(const Node& call, Rewriter& rewriter);

  View out;  ///< a matrix, or a batch of them
  View left;
  View right;
  std::optional<View> bias;
  bool relu = false;
  bool tf32 = false;
  std::vector<View> scales;
  std::optional<View> offsets;
  std::optional<loops::Windows> windows;
  std::vector<Preparation> preparations;

  /// With two twins, each element of the loop has a column from either half of the result.
  Loop loop(int twins = 1) const;
};

/// A loop that copies a tensor to one that lies in another order.
Node copy_call(const View& to, const View& from, const Node& origin);

/// A new buffer for matrices of these sizes, whose rows or else columns lie along memory, aligned.
View add_aligned_matrices(Rewriter& rewriter, const View& like, bool by_rows);

}  // namespace stepgraph::matmuls
