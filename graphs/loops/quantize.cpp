#include "stepgraph/graphs/loops/quantize.h"

#include <fmt/format.h>

#include "stepgraph/graphs/loops/source.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::loops {

QuantizeCall QuantizeCall::of(const Node& node) {
  using own_calls::Quantize;
  const View* by_rows = node.arguments[Quantize::by_rows].get<View>();
  const View* by_columns = node.arguments[Quantize::by_columns].get<View>();
  return {
      own_calls::view_at(node, Quantize::matrix),
      own_calls::view_at(node, by_rows != nullptr ? Quantize::by_rows : Quantize::by_columns).dtype,
      by_rows != nullptr, by_columns != nullptr};
}

LoopKernel QuantizeCall::kernel() const {
  constexpr int side = 128;  // of a block's tile, and its threads, as in the device code
  const int64_t rows = matrix.sizes[0];
  const int64_t columns = matrix.sizes[1];
  std::string name = fmt::format("quantize_{}x{}", rows, columns);
  std::string text = fmt::format(
      "#include \"quantize.cuh\"\nusing namespace stepgraph::device;\n"
      "struct Operands {{ void* at[5]; }};\n"
      "__global__ void __launch_bounds__({}) {}(const __grid_constant__ Operands operands) {{\n"
      "quantize<{}, {}, {}, {}, {}, {}, {}>(operands.at, {}, {});\n}}\n",
      side, name, cuda_type(matrix.dtype), format == DType::f8e4m3 ? "E4M3" : "E5M2", rows, columns,
      matrix.strides[0], by_rows, by_columns, literal(largest_of(format), DType::f32),
      literal(least_scale, DType::f32));
  return {{std::move(text), std::move(name)},
          {.blocks = static_cast<int>(ceil_div(rows, side) * ceil_div(columns, side)),
           .threads = side,
           .early = true}};
}

}  // namespace stepgraph::loops
