// How a table's columns become the model's inputs: categories one-hot, missing cells filled and
// flagged, and numbers standardized. All of that is learned from the training rows.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/trainer/data/field.h"

namespace stepgraph::sources {

/// A table's input columns, as csv::Table has them.
struct Cells {
  at::Tensor values;  ///< float32 [rows, columns]
  std::vector<std::string> names;
  std::vector<std::vector<std::string>> words;  ///< empty for a column of numbers
  std::function<Location(int64_t row)> place_of;

  Location where(int64_t row, size_t column) const;
};

/// Empty if the values can be the inputs as they are.
Encoding learn_encoding(const Cells& cells, const std::vector<int64_t>& training_rows,
                        bool standardize);

struct Encoded {
  at::Tensor inputs;
  std::vector<std::string> notes;  ///< what was filled in or not known
};

/// Throws InputError at a cell that the encoding has no way to take.
Encoded encode(const Cells& cells, const Encoding& encoding);

}  // namespace stepgraph::sources
