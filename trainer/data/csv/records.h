#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace stepgraph::csv {

inline constexpr size_t max_columns = size_t{1} << 20;

/// A row of the file.
struct Record {
  /// Views of the text, without the quotes and spaces around them. Doubled quotes stay doubled.
  std::vector<std::string_view> cells;
  int line = 0;
  /// Why the row could not be split, and the fix. A title may be anything, so this is no error yet.
  std::string fault;

  /// The number of cells up to the last that is not empty.
  size_t width() const;
};

/// Splits text whose lines end in "\n" into records. A copy reads on from the same place.
class RecordReader {
 public:
  RecordReader(std::string_view text, char delimiter) : rest_(text), delimiter_(delimiter) {}

  /// Skips rows whose cells are all empty. False at the end of the text.
  bool next(Record& record);

  /// How many rows of nothing but delimiters it has skipped before other rows.
  int empty_rows() const { return empty_rows_; }
  char delimiter() const { return delimiter_; }

 private:
  void read_row(Record& record);
  std::string_view take_plain();
  std::string_view take_quoted(std::string& fault);

  std::string_view rest_;
  char delimiter_;
  int line_ = 1;
  int empty_rows_ = 0;
};

/// Without the spaces at both ends, the no-break and zero-width kinds too.
std::string_view trim(std::string_view text);

/// A cell as messages show it: in quotes, on one line, and cut if it is long.
std::string quote(std::string_view cell);

}  // namespace stepgraph::csv
