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

}  // namespace stepgraph::csv
