// A loop with a large matmul, whose factors go through shared memory. Only Hopper runs it.
#pragma once

#include <variant>
#include <vector>

#include "stepgraph/graphs/loops/kernel.h"
#include "stepgraph/graphs/loops/product.h"
#include "stepgraph/kernels/tensor_map.h"

namespace stepgraph::loops {

/// The rows of such a loop's Tile. Its columns are 64, 128, 192 or 256, which twins share. A
/// cluster has `across` blocks one below the other, 1 or 2, or else `splits` that share the depth.
inline constexpr int staged_rows = 128;

inline bool is_staged(const Loop& loop) {
  return loop.tile.rows == staged_rows;
}

/// Whether the copy engine can fetch a factor, whichever way it lies.
bool suits_copies(const View& factor);

/// Whether it can be, with some tile.
bool can_stage(const Loop& loop);

/// The values that the multiplying warps hand to the epilogue, one for each twin. Where the loop
/// sees them only rounded, those warps scale them, add their bias and round them.
struct Handover {
  std::vector<int> values;
  DType type = DType::f32;
  std::vector<const Instruction*> biases;
  std::vector<const Instruction*> scales;
};

/// What follows from a staged loop's tile. It points into the loop.
struct Staging {
  explicit Staging(const Loop& loop);

  Product product;
  Handover handover;
  int columns = 0;    ///< of each twin
  int64_t tiles = 0;  ///< at most, counting each block of a cluster
  int64_t steps = 0;  ///< along the whole depth, each of 128 bytes
  /// The grid has a block for each tile, whose results take the place of its stages.
  bool once = false;
  /// Its rows of partial sums are fewer than its bands, so a block adds several bands to one.
  bool keeps_columns = false;
  int64_t stages = 0;
  int64_t scratch_at = 0;  ///< in shared memory, after the stages and the results
  bool is_possible = false;

  int64_t shared_bytes() const;
  int blocks(int multiprocessors) const;

 private:
  int64_t unit_ = 1;  // of the grid's size
  int64_t most_blocks_ = 0;
};

/// Its grid is for an H100, and `Staging::blocks` gives that for any other. After the operands it
/// takes the tensor maps.
LoopKernel generate_staged(const Loop& loop);

struct MappedFactor {
  const Instruction* factor;
  std::variant<TensorBoxes, TensorWindows> form;
};

/// The left one, and then the right ones.
std::vector<MappedFactor> mapped_factors(const Loop& loop);

inline constexpr int hopper_multiprocessors = 132;
inline constexpr int64_t hopper_shared_bytes = 227 << 10;  ///< the most that a block can have

}  // namespace stepgraph::loops
