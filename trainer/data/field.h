#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "stepgraph/support/mapped.h"
#include "stepgraph/trainer/stepfile/column_encoding.h"

namespace stepgraph {

/// What the loss makes of the target, which decides how a CSV's target column is read.
enum class TargetKind : uint8_t {
  classes,        ///< int64 labels from 0, a scalar a row
  probabilities,  ///< float32 from 0 to 1, one for each target column
  numbers,        ///< float32, one for each target column
};

/// One tensor of a batch.
struct Field {
  std::string name;            ///< what a layer's `from:` calls it
  std::vector<int64_t> shape;  ///< of one row: a batch has the rows in front
  /// Set when the values are int64: they lie from 0 to `classes` - 1. Otherwise they are float32.
  std::optional<int64_t> classes;
  std::vector<std::string> columns;  ///< their names, where it comes from a CSV file
  Encoding encoding;                 ///< of those columns, for an input
  std::vector<std::string> labels;   ///< a target's classes by name, unless they are their numbers

  bool operator==(const Field&) const = default;
};

/// What a batch holds: the inputs in this order, then the target.
struct BatchLayout {
  std::vector<Field> inputs;
  std::optional<Field> target;

  bool operator==(const BatchLayout&) const = default;
};

inline std::vector<std::string> input_names(const BatchLayout& layout) {
  return mapped(layout.inputs, &Field::name);
}

}  // namespace stepgraph
