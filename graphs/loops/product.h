// What a loop multiplies: matrices, groups of their rows or terms, or a convolution's windows.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::loops {

/// Along one side of the images, tap t of window w is the pixel `first + w stride + t dilation`.
/// Pixels past the edges are 0.
struct WindowAxis {
  int64_t windows = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t first = 0;
  int64_t dilation = 1;  ///< negative for an input's gradient

  /// The least pixel of a window.
  int64_t corner(int64_t window) const;
};

/// Down, and then across.
using Windows = std::array<WindowAxis, 2>;

/// The arguments of Op::windows.
std::vector<int64_t> constants_of(const Windows& windows);

/// What the offsets of a grouped matmul divide. Rows after the last group get zeros.
enum class Groups : uint8_t { none, rows, depth };

/// It points into its loop.
struct Product {
  explicit Product(const Loop& loop);

  std::vector<int> twins;  ///< the values that are matmuls
  const Instruction* left;
  std::vector<const Instruction*> rights;  ///< one for each twin
  const Instruction* offsets = nullptr;
  Groups groups = Groups::none;
  std::optional<Windows> windows;
  int64_t batch = 1;  ///< the result's matrices
  int64_t rows = 0;   ///< of each
  int64_t depth = 0;  ///< for each tap
  int64_t taps = 1;

  bool left_along_depth() const { return left->view.strides.back() == 1; }
  bool right_along_depth() const { return rights[0]->view.strides.back() != 1; }
  /// The terms of each sum, on average.
  double terms() const;
  double operations() const;
};

/// Whether a kernel that is not staged can run its matmul.
bool has_plain_product(const Loop& loop);

}  // namespace stepgraph::loops
