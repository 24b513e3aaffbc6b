#pragma once

#include <array>
#include <cstdint>

#include <c10/core/Device.h>

#include "stepgraph/graphs/plan/memory.h"

namespace stepgraph {

/// Bytes, by Region.
using ArenaBytes = std::array<int64_t, 2>;

ArenaBytes bytes_in(const Segments& segments);

/// The blocks in which an arena of that size is best allocated now.
MemoryPlan arena_blocks(const ArenaBytes& bytes, c10::Device device);

}  // namespace stepgraph
