#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace stepgraph {

/// How one column of a table becomes inputs. It is learned from the training rows.
struct ColumnEncoding {
  std::vector<std::string> categories;  ///< sorted, with an input for each; none for numbers
  double fill = 0;                      ///< for a missing cell: a number, or a category's place
  bool flagged = false;                 ///< one more input is 1 where the cell is missing
  double mean = 0;
  double deviation = 1;

  int64_t width() const { return std::max<int64_t>(1, std::ssize(categories)) + (flagged ? 1 : 0); }
  bool operator==(const ColumnEncoding&) const = default;
};

/// For each input column. Empty where all are numbers that the model takes as they are.
using Encoding = std::vector<ColumnEncoding>;

inline int64_t width_of(const Encoding& encoding) {
  int64_t width = 0;
  for (const ColumnEncoding& column : encoding) width += column.width();
  return width;
}

}  // namespace stepgraph
