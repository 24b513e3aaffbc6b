#include "stepgraph/trainer/data/csv/columns.h"

#include <map>

#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/stepfile/names.h"

namespace stepgraph::csv {
namespace {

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
  for (size_t column = 0; column < taken.size(); ++column) {
    if (!taken[column]) columns.ignored.push_back(column);
  }
  return columns;
}

}  // namespace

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
