#include "stepgraph/support/checksum.h"

#include <isa-l/crc.h>
#include <isa-l/crc64.h>

namespace stepgraph {
namespace {

unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<unsigned char*>(const_cast<char*>(text.data()));
}

}  // namespace

uint32_t crc32c(std::string_view bytes, uint32_t before) {
  constexpr size_t most = size_t{1} << 30;  // the library counts in an int
  uint32_t sum = ~before;
  for (size_t start = 0; start < bytes.size(); start += most) {
    const std::string_view piece = bytes.substr(start, most);
    sum = crc32_iscsi(bytes_of(piece), static_cast<int>(piece.size()), sum);
  }
  return ~sum;
}

uint64_t crc64(std::string_view bytes) {
  return crc64_ecma_refl(0, bytes_of(bytes), bytes.size());
}

}  // namespace stepgraph
