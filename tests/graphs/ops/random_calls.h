// The calls that random programs are made of.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include <ATen/core/Tensor.h>

namespace stepgraph::test {

inline constexpr int64_t ignored_label = -100;
inline constexpr int64_t most_multiplied = 1100;

// `a` and `b` are rows × columns, like every result, and `c` has b's values in a's type.
struct Operands {
  at::Tensor a;
  at::Tensor b;
  at::Tensor c;
  at::Tensor scale;  // an element for each column, in a's type
  at::Tensor shift;
  at::Tensor labels;  // a column for each row
  at::ScalarType type = at::kFloat;
  at::Tensor weight;  // hidden × columns, in a's type, in a program of layers

  int64_t rows() const { return a.size(0); }
  int64_t columns() const { return a.size(1); }
  bool can_multiply() const { return std::max(rows(), columns()) <= most_multiplied; }
};

struct Call {
  std::string_view name;
  at::Tensor (*make)(const Operands&);
};

struct CallTables {
  std::span<const Call> usual;
  std::span<const Call> rarer;
  std::span<const Call> layers;
  std::span<const Call> lookups;
  std::span<const Call> pieces;
  std::span<const Call> statistics;
  std::span<const Call> thresholds;
};

CallTables call_tables();

}  // namespace stepgraph::test
