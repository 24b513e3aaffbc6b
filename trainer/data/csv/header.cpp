#include "stepgraph/trainer/data/csv/header.h"

#include <algorithm>
#include <compare>
#include <optional>
#include <span>
#include <utility>

#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/data/csv/number.h"
#include "stepgraph/trainer/stepfile/names.h"

namespace stepgraph::csv {
namespace {

constexpr std::string_view usual_delimiters = ",;\t|";
constexpr int rows_searched = 100;

bool all_numbers(const Record& row) {
  return std::ranges::all_of(row.cells, [](auto cell) { return cell.empty() || is_number(cell); });
}

// pandas names columns 0, 1, 2 and so on when they have no names.
bool counts_columns(const Record& row) {
  const std::span cells = std::span(row.cells).first(row.width());
  const size_t first = cells.empty() || !cells.front().empty() ? 0 : 1;
  for (size_t i = first; i < cells.size(); ++i) {
    if (cells[i] != std::to_string(i - first)) return false;
  }
  return cells.size() > 2;
}

bool has_targets(const Record& row, const DataSpec& spec) {
  std::vector<std::string> names;
  for (const std::string_view cell : row.cells) {
    if (!cell.empty()) names.push_back(loose_name(cell));
  }
  std::ranges::sort(names);
  const std::vector<std::string>& known = spec.inputs.empty() ? spec.target : spec.inputs;
  return names.size() > 1 && !known.empty() &&
         std::ranges::all_of(known, [&](const std::string& target) {
           return std::ranges::binary_search(names, loose_name(target));
         });
}

// How much a row looks like the header. The earlier members count for more.
struct Likeness {
  bool names_targets = false;
  bool split = false;  // no cell of it is really several, joined by another delimiter
  bool only_words = false;
  bool heads_numbers = false;  // the next row is as wide and holds a number
  size_t width = 0;

  auto operator<=>(const Likeness&) const = default;
};

Likeness likeness(const Record& row, const Record& next, const DataSpec& spec) {
  return {
      .names_targets = has_targets(row, spec) && (!all_numbers(row) || counts_columns(row)),
      .split = row.width() > 1 || row.cells[0].find_first_of(usual_delimiters) == std::string::npos,
      .only_words = std::ranges::none_of(row.cells, is_number),
      .heads_numbers = next.width() == row.width() && std::ranges::any_of(next.cells, is_number),
      .width = row.width()};
}

struct Candidate {
  Likeness likeness;
  Record row;
  RecordReader below;
};

void find_better(RecordReader reader, const DataSpec& spec, std::optional<Candidate>& best) {
  Record row;
  bool more = reader.next(row);
  for (int i = 0; more && i < rows_searched; ++i) {
    const RecordReader below = reader;
    Record next;
    more = reader.next(next);
    const Likeness found = likeness(row, next, spec);
    if (!best || found > best->likeness) best = Candidate{found, row, below};
    row = std::move(next);
  }
}

// Excel's way to state the delimiter: a first line of `sep=;`.
std::optional<char> take_declared_delimiter(std::string_view& text) {
  const size_t at = text.starts_with('"') ? 1 : 0;
  if (text.size() < at + 5 || lower_case(text.substr(at, 4)) != "sep=") return std::nullopt;
  const char delimiter = text[at + 4];
  text.remove_prefix(std::min(text.find('\n'), text.size()));
  return delimiter == '\n' ? std::nullopt : std::optional(delimiter);
}

// Rows above the header are dropped as a title, which must not happen to data.
void check_title(RecordReader reader, const Record& header, const std::string& file) {
  for (Record row; reader.next(row) && row.line < header.line;) {
    if (row.width() == header.width() && all_numbers(row)) {
      throw InputError({file, row.line},
                       fmt::format("a row of numbers comes before the header, which seems to be on "
                                   "line {}. Put a row that names the columns above all the data.",
                                   header.line));
    }
  }
}

}  // namespace

Header find_header(std::string_view text, const DataSpec& spec) {
  const std::string file = spec.files.front();
  const std::optional<char> declared = take_declared_delimiter(text);
  const std::optional<char> given = spec.delimiter ? spec.delimiter : declared;
  if (given == '"') {
    throw InputError({file},
                     "a quote cannot separate the columns. Name another delimiter in "
                     "data.delimiter, or in the file's `sep=` line.");
  }
  std::optional<Candidate> best;
  for (const char delimiter : given ? std::string(1, *given) : std::string(usual_delimiters)) {
    find_better({text, delimiter}, spec, best);
  }
  if (!best) throw InputError({file}, "the file is empty. It needs a header and rows of numbers.");

  const Record& row = best->row;
  if (!row.fault.empty()) throw InputError({file, row.line}, row.fault);
  if (all_numbers(row) && !best->likeness.names_targets) {
    throw InputError({file, row.line},
                     "the file has no header. Add a first row that names the columns.");
  }
  check_title({text, best->below.delimiter()}, row, file);
  const std::span names = std::span(row.cells).first(row.width());
  return {{names.begin(), names.end()}, row.line, best->below};
}

}  // namespace stepgraph::csv
