// The header of a CSV file, and what the columns that it names are for.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "stepgraph/trainer/data/csv/records.h"
#include "stepgraph/trainer/stepfile/data_spec.h"

namespace stepgraph::csv {

/// The row that names the columns.
struct Header {
  std::vector<std::string> names;  ///< up to the last column that has one
  int line = 0;
  RecordReader rows;  ///< reads the rows below it
};

/// Finds the header and the delimiter together: the rows above the header may be anything, and the
/// rows below it may hold decimal commas.
Header find_header(std::string_view text, const DataSpec& spec);

/// As in files that were joined end to end. A header of numbers could be a row of data too.
bool repeats_header(const Record& row, const Header& header);

/// What each column of the file is for, by its index.
struct Columns {
  std::vector<size_t> inputs;
  std::vector<size_t> targets;  ///< in the order that the step file names them
  std::vector<size_t> ignored;
  std::vector<size_t> unnamed;     ///< these must be empty, or number the rows
  std::vector<size_t> categories;  ///< those of the above that data.categories names
};

Columns choose_columns(const Header& header, const DataSpec& spec);

/// `column "label"`, or `column 3` where it has no name.
std::string describe_column(const Header& header, size_t column);

}  // namespace stepgraph::csv
