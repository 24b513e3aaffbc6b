#include "stepgraph/graphs/loops/matmul.h"

#include <algorithm>

#include <fmt/format.h>

#include "stepgraph/graphs/loops/source.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::loops {
namespace {

constexpr int64_t round_bytes = 64;  // of each row

// `outer` is the dimension that the matmul has too, and `depth` the other.
std::string side(const View& factor, size_t outer, size_t depth) {
  const auto aligned = [&](int64_t elements) { return elements * size_of(factor.dtype) % 16 == 0; };
  const bool vectors = aligned(factor.offset) && aligned(batch_stride(factor)) &&
                       aligned(std::max(factor.strides[outer], factor.strides[depth]));
  return fmt::format("Side<{}, {}, {}, {}, {}>", factor.sizes[outer], factor.sizes[depth],
                     factor.strides[outer], factor.strides[depth], vectors);
}

}  // namespace

int64_t rounds_of(const Loop& loop) {
  const View& left = loop.left().view;
  return ceil_div(left.sizes.back() * size_of(left.dtype), round_bytes * loop.tile.splits);
}

int64_t rounds_at_once(const Loop& loop) {
  const Tile& tile = loop.tile;
  const int registers = tile.warps() >= 8 ? 72 : 96;
  const int most = std::max(1, 2 * registers / (tile.rows + tile.columns / tile.across));
  return ceil_div(rounds_of(loop), ceil_div(rounds_of(loop), most));
}

int sum_registers(const Loop& loop) {
  if (loop.matmul() == nullptr) return 0;
  const bool doubles = loop.matmul()->op == Op::matmul && loop.left().type == DType::f32;
  return loop.tile.rows * loop.tile.columns / loop.tile.across / (doubles ? 16 : 32);
}

int64_t sum_bytes(const Loop& loop) {
  const Tile& tile = loop.tile;
  return loop.matmul() == nullptr ? 0 : int64_t{4} * tile.splits * tile.rows * (tile.columns + 4);
}

std::string matmul_type(const Loop& loop, const std::optional<Held>& left) {
  View from = loop.left().view;
  if (left) from = {0, from.dtype, {loop.tile.rows, from.sizes.back()}, {left->leading, 1}};
  const Tile& tile = loop.tile;
  return fmt::format("Matmul<{}, Precision::{}, {}, {}, {}, {}, {}, {}>", cuda_type(from.dtype),
                     loop.matmul()->op == Op::matmul ? "exact" : "tf32",
                     sides_of(from, loop.right().view), tile.rows, tile.columns, tile.across,
                     tile.splits, rounds_at_once(loop));
}

std::string sides_of(const View& left, const View& right) {
  const size_t last = right.sizes.size() - 1;
  return side(left, last - 1, last) + ", " + side(right, last, last - 1);
}

int64_t batch_stride(const View& factor) {
  return factor.sizes.size() == 3 ? factor.strides[0] : 0;
}

}  // namespace stepgraph::loops
