#pragma once

#include <cstdint>
#include <span>

namespace stepgraph {

/// What a step file may ask for. docs/step-files.md lists these.
namespace limits {

inline constexpr int64_t file_bytes = int64_t{2} << 20;
inline constexpr int nesting = 64;              ///< lists and maps inside each other
inline constexpr int64_t values = 1'000'000;    ///< with aliases expanded
inline constexpr int64_t text_bytes = 1024;     ///< of one key or value
inline constexpr int64_t name_bytes = 64;       ///< of a layer, a field or a stream
inline constexpr int64_t fields = 1024;         ///< of random data, or arrays
inline constexpr int64_t repeat = 50'000;       ///< `times` of one `repeat`
inline constexpr int64_t layers = 100'000;      ///< with `repeat` written out
inline constexpr int64_t links = 1'000'000;     ///< inputs, weights and orders of all layers
inline constexpr int64_t dimensions = 8;        ///< of one row
inline constexpr int64_t size = 1'000'000'000;  ///< of one dimension
inline constexpr int64_t micro_batches = 1'000'000;
inline constexpr int64_t steps = 1'000'000'000'000;
inline constexpr int64_t parameters = 10'000'000'000;       ///< numbers in a model
inline constexpr int64_t tensor_elements = 10'000'000'000;  ///< in one tensor of a batch

}  // namespace limits

/// The product of positive sizes, or the largest int64 where it would overflow.
inline int64_t count_elements(std::span<const int64_t> shape, int64_t rows = 1) {
  int64_t count = rows;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(count, size, &count)) return INT64_MAX;
  }
  return count;
}

}  // namespace stepgraph
