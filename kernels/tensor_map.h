// How Hopper's copy engine sees a factor. Its elements have 1, 2 or 4 bytes, and it rounds
// those of 4 to TF32. Sizes and strides are in elements, with the dimension along memory first.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace stepgraph {

/// Matrices, along one or two more dimensions.
struct TensorBoxes {
  int element_bytes = 2;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;  ///< of all but the first
  std::array<int, 2> box{};      ///< what one copy takes. Its rows are 128 bytes.
};

/// Images with their channels last. One copy takes 128 bytes of a tap's channels for 128 windows.
struct TensorWindows {
  int element_bytes = 2;
  std::array<int64_t, 4> sizes{};
  std::array<int64_t, 3> strides{};
  std::array<int64_t, 2> first_corner{};  ///< from the first pixel
  std::array<int64_t, 2> last_corner{};   ///< from the last pixel
  std::array<int64_t, 2> steps{};         ///< from one window to the next
};

/// A kernel's parameter.
struct alignas(128) TensorMap {
  std::array<uint64_t, 16> words{};
};

/// Copies through it swizzle their rows, and fill with zeros past the edges.
TensorMap make_tensor_map(void* address, const TensorBoxes& boxes);
TensorMap make_tensor_map(void* address, const TensorWindows& windows);

}  // namespace stepgraph
