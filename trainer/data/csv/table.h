#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "stepgraph/trainer/data/field.h"
#include "stepgraph/trainer/stepfile/data_spec.h"

namespace stepgraph::csv {

/// The cells of a CSV file, row after row, and then those of its validation file.
struct Table {
  /// Numbers are already scaled. A word is its place in `words`, and a missing cell is NaN.
  std::vector<float> inputs;
  std::vector<int64_t> labels;  ///< for TargetKind::classes: from 0
  std::vector<float> targets;   ///< for the other kinds
  std::vector<int> lines;       ///< of each row
  std::vector<std::string> input_names;
  std::string label_column;  ///< as messages name it

  std::map<size_t, std::vector<std::string>> words;  ///< of the inputs that hold categories
  /// What the labels, or the 0 and 1 of one column of probabilities, stand for. Empty if for
  /// themselves.
  std::vector<std::string> classes;
  int64_t validation_rows = 0;  ///< the last ones, from data.validation_file
  int64_t empty_rows = 0;       ///< of new rows, those with no value at all, which get no answer
  int64_t unlabelled_rows = 0;  ///< these are left out
};

/// Throws InputError, with the file, line and column, for anything that it cannot read for sure.
Table read_table(const DataSpec& spec, TargetKind kind);

/// Turns whole numbers into their places among the different ones, and returns those as text.
std::vector<std::string> number_from_zero(std::vector<int64_t>& labels);

}  // namespace stepgraph::csv
