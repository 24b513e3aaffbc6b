#include "stepgraph/support/checksum.h"

#include <array>
#include <cstring>

namespace stepgraph {
namespace {

constexpr std::array<uint32_t, 256> remainders = [] {
  constexpr uint32_t castagnoli = 0x82f63b78;
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t rest = byte;
    for (int bit = 0; bit < 8; ++bit) rest = (rest >> 1) ^ (rest % 2 * castagnoli);
    table[byte] = rest;
  }
  return table;
}();

#ifdef __x86_64__
__attribute__((target("sse4.2"))) uint32_t take_words(std::string_view& bytes, uint32_t sum) {
  for (uint64_t word = 0; bytes.size() >= sizeof(word); bytes.remove_prefix(sizeof(word))) {
    std::memcpy(&word, bytes.data(), sizeof(word));
    sum = static_cast<uint32_t>(__builtin_ia32_crc32di(sum, word));
  }
  return sum;
}
#endif

}  // namespace

uint32_t crc32c(std::string_view bytes, uint32_t before) {
  uint32_t sum = ~before;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) sum = take_words(bytes, sum);
#endif
  for (const char byte : bytes) sum = remainders[(sum ^ byte) & 0xff] ^ (sum >> 8);
  return ~sum;
}

}  // namespace stepgraph
