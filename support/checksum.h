#pragma once

#include <cstdint>
#include <string_view>

namespace stepgraph {

/// CRC-32C. `before` is that of the bytes which these follow.
uint32_t crc32c(std::string_view bytes, uint32_t before = 0);

struct FileSummary {
  int64_t bytes = 0;
  uint32_t crc32c = 0;

  bool operator==(const FileSummary&) const = default;
};

}  // namespace stepgraph
