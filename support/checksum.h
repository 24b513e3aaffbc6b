#pragma once

#include <cstdint>
#include <string_view>

namespace stepgraph {

/// CRC-32C. `before` is that of the bytes which these follow.
uint32_t crc32c(std::string_view bytes, uint32_t before = 0);
/// CRC-64/XZ, for the keys of a cache. It is the same in every build.
uint64_t crc64(std::string_view bytes);

struct FileSummary {
  int64_t bytes = 0;
  uint32_t crc32c = 0;

  bool operator==(const FileSummary&) const = default;
};

}  // namespace stepgraph
