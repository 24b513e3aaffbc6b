#include "stepgraph/trainer/data/csv/table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/data/csv/header.h"
#include "stepgraph/trainer/data/csv/number.h"
#include "stepgraph/trainer/data/csv/records.h"
#include "stepgraph/trainer/data/text_file.h"
#include "stepgraph/trainer/stepfile/syntax/encoding.h"

namespace stepgraph::csv {
namespace {

constexpr int64_t max_label = std::numeric_limits<int32_t>::max();

bool is_total_caption(std::string_view cell) {
  static constexpr std::array captions{"total", "totals", "grand total", "sum", "average", "mean"};
  if (cell.ends_with(':')) cell.remove_suffix(1);
  return std::ranges::count(captions, lower_case(cell)) > 0;
}

class TableReader {
 public:
  TableReader(std::string_view text, const DataSpec& spec, TargetKind kind)
      : spec_(spec),
        kind_(kind),
        header_(find_header(text, spec)),
        columns_(choose_columns(header_, spec)) {}

  Table read() && {
    decimal_ = spec_.decimal ? *spec_.decimal : find_decimal_mark();
    for (RecordReader rows = header_.rows; rows.next(row_);) {
      if (!repeats_header()) add_row();
    }
    if (table_.lines.empty()) {
      throw InputError({spec_.files.front(), header_.line},
                       "there are no rows below the header. Add the data.");
    }
    if (first_total_ && first_total_->line == table_.lines.back()) {
      throw InputError(*first_total_,
                       "the last row looks like a summary of the others. Remove it, or reword this "
                       "cell if the row is data.");
    }
    if (!table_.labels.empty()) table_.label_column = describe_column(header_, columns_.targets[0]);
    for (const size_t column : columns_.inputs) table_.input_names.push_back(header_.names[column]);
    return std::move(table_);
  }

 private:
  InputError error(const Record& row, size_t column, const std::string& message) const {
    return {{spec_.files.front(), row.line, describe_column(header_, column)}, message};
  }

  // The first cell that only one mark explains decides for the whole file.
  char find_decimal_mark() {
    std::optional<InputError> doubt;
    RecordReader rows = header_.rows;
    for (Record row; rows.next(row) && row.fault.empty();) {
      for (const auto* columns : {&columns_.inputs, &columns_.targets}) {
        for (const size_t column : *columns) {
          const std::string_view cell = column < row.cells.size() ? row.cells[column] : "";
          if (std::ranges::none_of(cell, [](char c) { return c == '.' || c == ','; })) continue;
          const std::optional<double> with_point = parse_number(cell, '.');
          const std::optional<double> with_comma = parse_number(cell, ',');
          if (with_point.has_value() != with_comma.has_value()) {
            decimal_reason_ = fmt::format("{} on line {}", quote(cell), row.line);
            return with_point ? '.' : ',';
          }
          // Semicolons hint at a country where the point groups thousands.
          const bool plain = rows.delimiter() != ';' && cell.find(',') == std::string_view::npos;
          if (!with_point || plain || doubt) continue;
          doubt = error(row, column,
                        fmt::format(R"({} could be {} or {}. Set data.decimal to "." or ",".)",
                                    quote(cell), *with_point, *with_comma));
        }
      }
    }
    if (doubt) throw InputError(*doubt);
    return '.';
  }

  // As in files that were joined end to end. A header of numbers could be a row of data too.
  bool repeats_header() const {
    return std::ranges::equal(std::span(row_.cells).first(row_.width()), header_.names) &&
           !std::ranges::all_of(header_.names,
                                [](const auto& name) { return name.empty() || is_number(name); });
  }

  void add_row() {
    check_shape();
    for (const size_t column : columns_.unnamed) check_unnamed(column);
    for (const size_t column : columns_.inputs) {
      table_.inputs.push_back(as_float(number(column) * spec_.scale, column));
    }
    for (const size_t column : columns_.targets) add_target(column);
    table_.lines.push_back(row_.line);
    if (!first_total_) note_total();
  }

  // A spreadsheet's row of totals would pass for data if its caption is in an ignored column.
  void note_total() {
    for (const size_t column : columns_.ignored) {
      if (!is_total_caption(row_.cells[column])) continue;
      first_total_ = {spec_.files.front(), row_.line, describe_column(header_, column)};
    }
  }

  void check_shape() const {
    const size_t expected = header_.names.size();
    if (!row_.fault.empty()) throw InputError({spec_.files.front(), row_.line}, row_.fault);
    if (row_.cells.size() >= expected && row_.width() <= expected) return;
    const bool is_short = row_.cells.size() < expected;
    throw error(row_, is_short ? row_.cells.size() : expected - 1,
                fmt::format("the row has {} cells, and the header on line {} has {}. {}",
                            is_short ? row_.cells.size() : row_.width(), header_.line, expected,
                            is_short ? "Fill in the row, or remove it."
                                     : "Remove the extra cells, or put quotes around a cell that "
                                       "holds the delimiter."));
  }

  // pandas and R write the row numbers first, from 0 or 1, under an empty name.
  void check_unnamed(size_t column) {
    const std::string_view cell = row_.cells[column];
    if (column == 0 && table_.lines.empty() && (cell == "0" || cell == "1")) {
      first_row_number_ = cell == "1" ? 1 : 0;
    }
    const bool numbers_rows = column == 0 && first_row_number_;
    if (cell == (numbers_rows ? std::to_string(*first_row_number_ + table_.lines.size()) : "")) {
      return;
    }
    throw error(row_, column,
                R"(the column has values but no name. Name it, or add "" to data.ignore.)");
  }

  double number(size_t column) const {
    const std::string_view cell = row_.cells[column];
    const std::optional<double> value = parse_number(cell, decimal_);
    if (value && std::isfinite(*value)) return *value;
    if (cell.empty())
      throw error(row_, column, "the cell is empty. Fill it in, or remove the row.");
    std::string fault = "is not a number. Correct it, or list the column in data.ignore.";
    if (value) {
      fault = "is not a finite number. Replace it, or remove the row.";
    } else if (is_number(cell)) {
      fault = fmt::format("has another decimal mark than {}. Use \"{}\" in the whole file.",
                          decimal_reason_, decimal_);
    } else if (!spec_.inputs.empty() || std::ranges::count(columns_.targets, column) > 0) {
      fault = kind_ == TargetKind::classes ? "is not a number. Number the classes from 0."
                                           : "is not a number. Correct it, or remove the row.";
    }
    throw error(row_, column, quote(cell) + " " + fault);
  }

  float as_float(double value, size_t column) const {
    if (std::abs(value) <= std::numeric_limits<float>::max()) return static_cast<float>(value);
    throw error(row_, column,
                fmt::format("{} is too large for float32. Scale the column down.", value));
  }

  void add_target(size_t column) {
    const double value = number(column);
    const auto refuse = [&](std::string_view fault) {
      return error(row_, column, fmt::format("{} {}", quote(row_.cells[column]), fault));
    };
    if (kind_ == TargetKind::probabilities && (value < 0 || value > 1)) {
      throw refuse("is out of range for a probability. Write a number from 0 to 1.");
    }
    if (kind_ != TargetKind::classes) {
      table_.targets.push_back(as_float(value, column));
      return;
    }
    if (value != std::floor(value)) {
      throw refuse("is not a whole number, as a label must be. Correct it, or use another loss.");
    }
    if (value < 0 || value > max_label) {
      throw refuse("is out of range for a label. Number the classes from 0.");
    }
    table_.labels.push_back(static_cast<int64_t>(value));
  }

  const DataSpec& spec_;
  TargetKind kind_;
  Header header_;
  Columns columns_;
  char decimal_ = '.';
  std::string decimal_reason_ = "data.decimal";
  std::optional<size_t> first_row_number_;
  std::optional<Location> first_total_;
  Record row_;
  Table table_;
};

}  // namespace

Table read_table(const DataSpec& spec, TargetKind kind) {
  if (spec.files.size() != 1) throw InputError(spec.files_where, "name exactly one CSV file.");
  if (kind == TargetKind::classes && spec.target.size() > 1) {
    throw InputError(spec.target_where, "the loss takes one column of labels. Name only that one.");
  }
  const std::string text = as_utf8(read_text_file(spec.files.front(), spec.files_where));
  return TableReader(text, spec, kind).read();
}

}  // namespace stepgraph::csv
