// What the fuzz targets share. docs/fuzzing.md lists them.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include <sys/mman.h>
#include <unistd.h>

#include "stepgraph/support/error.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace stepgraph::fuzz {

inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "This does not hold: %s\n", rule);
  std::abort();
}

inline std::string_view as_text(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

/// Cuts off the first byte, and returns it. 0 if there is none.
inline uint8_t take_byte(std::string_view& input) {
  if (input.empty()) return 0;
  const auto first = static_cast<uint8_t>(input.front());
  input.remove_prefix(1);
  return first;
}

/// Nothing if `parse` throws a `Refusal`. Any other exception is a finding.
template <typename Refusal = InputError, typename Parse>
auto unless_refused(const Parse& parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const Refusal&) {
    return std::nullopt;
  }
}

/// The path of a file in memory that holds `bytes` until the next call.
inline std::string as_file(std::string_view bytes) {
  static const int file = memfd_create("input", 0);
  require(pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes) &&
              ftruncate(file, std::ssize(bytes)) == 0,
          "the input can be written to a file");
  return "/proc/self/fd/" + std::to_string(file);
}

}  // namespace stepgraph::fuzz
