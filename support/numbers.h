#pragma once

#include <cstdint>

namespace stepgraph {

constexpr int64_t ceil_div(int64_t top, int64_t bottom) {
  return (top + bottom - 1) / bottom;
}

}  // namespace stepgraph
