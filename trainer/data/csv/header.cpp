#include "stepgraph/trainer/data/csv/header.h"

#include <algorithm>
#include <compare>
#include <map>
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
  return (names.size() > 1 || spec.inputs.size() == 1) && !known.empty() &&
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
    // A label may equal its column's name. Only the next row can be the second of two headers.
    const bool is_data = best && best->likeness.names_targets && best->likeness.only_words &&
                         found.width == best->likeness.width &&
                         best->below.delimiter() == below.delimiter() &&
                         row.line > best->row.line + 1;
    if (!best || (found > best->likeness && !is_data)) best = Candidate{found, row, below};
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

// The columns with exactly that name, else those with its loose name.
std::vector<size_t> find_columns(const Header& header, const std::string& name,
                                 const std::string& key, const Location& where) {
  const std::string loose = loose_name(name);
  std::vector<size_t> exact;
  std::vector<size_t> close;
  for (size_t column = 0; column < header.names.size(); ++column) {
    if (header.names[column] == name) exact.push_back(column);
    if (loose_name(header.names[column]) == loose) close.push_back(column);
  }
  if (!close.empty()) return exact.empty() ? close : exact;
  const std::string advice =
      header.names.size() > 1
          ? suggest(name, header.names)
          : fmt::format("Its only column is {}: set data.delimiter to what separates the columns.",
                        quote(header.names.front()));
  throw InputError(where, fmt::format("the header has no column {}, which {} names. {}",
                                      quote(name), key, advice));
}

// Columns of one name are taken from left to right.
Columns pick_inputs(const Header& header, const DataSpec& spec, const Location& where) {
  Columns columns;
  std::vector<bool> taken(header.names.size());
  std::map<std::string_view, std::vector<size_t>> left;  // last first
  for (size_t column = taken.size(); column-- > 0;) left[header.names[column]].push_back(column);
  for (const std::string& name : spec.inputs) {
    if (!left.contains(name)) left[name] = find_columns(header, name, "the model", where);
    std::vector<size_t>& found = left[name];
    if (found.empty() || taken[found.back()]) {
      throw InputError(where,
                       fmt::format("the model takes another column {}. Add it.", quote(name)));
    }
    taken[found.back()] = true;
    columns.inputs.push_back(found.back());
    found.pop_back();
  }
  for (const std::string& name : spec.inputs) {
    if (left[name].empty()) continue;
    throw InputError(where, fmt::format("several columns are called {}. Rename one.", quote(name)));
  }
  for (const std::string& name : spec.target) {
    columns.targets.push_back(find_columns(header, name, "data.target", where)[0]);
    taken[columns.targets.back()] = true;
  }
  for (size_t column = 0; column < taken.size(); ++column) {
    if (!taken[column]) columns.ignored.push_back(column);
  }
  return columns;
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
  if (!best) throw InputError({file}, "the file is empty. It needs a header, and rows below that.");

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

bool repeats_header(const Record& row, const Header& header) {
  return std::ranges::equal(std::span(row.cells).first(row.width()), header.names) &&
         !std::ranges::all_of(header.names,
                              [](const auto& name) { return name.empty() || is_number(name); });
}

Columns choose_columns(const Header& header, const DataSpec& spec) {
  const Location where{spec.files.front(), header.line};
  if (!spec.inputs.empty()) return pick_inputs(header, spec, where);
  const std::string target_key =
      spec.target_where.file.empty()
          ? "data.target"
          : fmt::format("data.target ({}:{})", spec.target_where.file, spec.target_where.line);
  Columns columns;
  std::vector<bool> taken(header.names.size());
  for (const std::string& name : spec.ignore) {
    for (const size_t column : find_columns(header, name, "data.ignore", where)) {
      if (!taken[column]) columns.ignored.push_back(column);
      taken[column] = true;
    }
  }

  for (const std::string& name : spec.target) {
    const std::vector<size_t> found = find_columns(header, name, target_key, where);
    if (found.size() > 1) {
      throw InputError(where, fmt::format("columns {} and {} are both called {}. Rename one.",
                                          found[0] + 1, found[1] + 1, quote(name)));
    }
    if (taken[found[0]]) {
      throw InputError(spec.target_where,
                       fmt::format("column {} is named twice in data.target and data.ignore. "
                                   "Name it once.",
                                   quote(name)));
    }
    taken[found[0]] = true;
    columns.targets.push_back(found[0]);
  }

  for (size_t column = 0; column < taken.size(); ++column) {
    if (taken[column]) continue;
    (header.names[column].empty() ? columns.unnamed : columns.inputs).push_back(column);
  }
  for (const std::string& name : spec.categories)
    std::ranges::copy(find_columns(header, name, "data.categories", where),
                      std::back_inserter(columns.categories));
  if (columns.inputs.empty()) {
    throw InputError(where,
                     "no column is left for the input. Add one, or name fewer in data.target and "
                     "data.ignore.");
  }
  return columns;
}

std::string describe_column(const Header& header, size_t column) {
  const std::string& name = header.names[column];
  return "column " + (name.empty() ? std::to_string(column + 1) : quote(name));
}

}  // namespace stepgraph::csv
