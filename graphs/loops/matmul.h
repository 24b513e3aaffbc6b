// The matmul in a loop: what its tile takes, and its CUDA.
#pragma once

#include <optional>
#include <string>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::loops {

/// What each supported GPU gives a block.
inline constexpr int64_t most_shared_bytes = 96 << 10;

/// Rows that one loop of a chain leaves in shared memory for the next.
struct Held {
  int64_t offset = 0;   ///< in bytes
  int64_t leading = 0;  ///< in elements
};

/// How often a warp loads fragments.
int64_t rounds_of(const Loop& loop);
/// How many rounds are in flight together.
int64_t rounds_at_once(const Loop& loop);
/// The registers that a thread's sums take.
int sum_registers(const Loop& loop);
/// The shared memory for the sums of a tile. 0 without a matmul.
int64_t sum_bytes(const Loop& loop);

/// The `device::Matmul` of a loop, whose left factor may be held.
std::string matmul_type(const Loop& loop, const std::optional<Held>& left);

/// The `device::Side` of each factor of a product.
std::string sides_of(const View& left, const View& right);

/// From one matrix of a factor to the next, in elements.
int64_t batch_stride(const View& factor);

}  // namespace stepgraph::loops
