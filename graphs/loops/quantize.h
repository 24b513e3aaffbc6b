#pragma once

#include "stepgraph/graphs/loops/kernel.h"

namespace stepgraph::loops {

/// What the sizes of an FP8 matrix have to be multiples of.
inline constexpr int64_t fp8_unit = 16;

/// The product of two scales is then still a normal float32.
inline constexpr double least_scale = 0x1p-60;

/// The largest finite value of an FP8 type.
constexpr double largest_of(DType format) {
  return format == DType::f8e4m3 ? 448 : 57344;
}

/// A call of own_calls::Quantize.
struct QuantizeCall {
  static QuantizeCall of(const Node& node);

  View matrix;  ///< aligned, and by rows
  DType format = DType::f8e4m3;
  bool by_rows = false;
  bool by_columns = false;

  /// Its operands are the call's arguments, and null for a copy that is not wanted.
  LoopKernel kernel() const;
};

}  // namespace stepgraph::loops
