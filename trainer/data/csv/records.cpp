#include "stepgraph/trainer/data/csv/records.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

namespace stepgraph::csv {

size_t Record::width() const {
  size_t count = cells.size();
  while (count > 0 && cells[count - 1].empty()) --count;
  return count;
}

bool RecordReader::next(Record& record) {
  for (int skipped = 0; !rest_.empty(); skipped += record.cells.size() > 1 ? 1 : 0) {
    read_row(record);
    if (record.width() == 0 && record.fault.empty()) continue;
    empty_rows_ += skipped;
    return true;
  }
  return false;
}

void RecordReader::read_row(Record& record) {
  record.cells.clear();
  record.fault.clear();
  record.line = line_;
  while (true) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    const std::string_view cell = rest_.starts_with('"') ? take_quoted(record.fault) : take_plain();
    if (record.cells.size() < max_columns) {
      record.cells.push_back(trim(cell));
    } else if (record.fault.empty()) {
      record.fault = fmt::format("the row has more than {} cells. Use fewer columns.", max_columns);
    }
    if (rest_.empty()) return;
    const char end = rest_.front();
    rest_.remove_prefix(1);
    if (end == '\n') {
      ++line_;
      return;
    }
  }
}

std::string_view RecordReader::take_plain() {
  size_t length = 0;
  while (length < rest_.size() && rest_[length] != delimiter_ && rest_[length] != '\n') ++length;
  const std::string_view cell = rest_.substr(0, length);
  rest_.remove_prefix(length);
  return cell;
}

std::string_view RecordReader::take_quoted(std::string& fault) {
  const RecordReader before = *this;
  size_t close = rest_.find('"', 1);
  while (close != std::string_view::npos && rest_.substr(close).starts_with("\"\"")) {
    close = rest_.find('"', close + 2);
  }
  if (close != std::string_view::npos) {
    const std::string_view cell = rest_.substr(1, close - 1);
    line_ += static_cast<int>(std::ranges::count(cell, '\n'));
    rest_.remove_prefix(close + 1);
    if (trim(take_plain()).empty()) return cell;
  }
  *this = before;
  const std::string_view cell = take_plain();
  if (fault.empty()) {
    fault =
        fmt::format("the quote that opens {} is not closed at the cell's end. Add or remove one.",
                    quote(cell.substr(1)));
  }
  return cell;
}

std::string_view trim(std::string_view text) {
  const auto visible = [](char byte) { return byte > ' ' && byte <= '~'; };
  if (text.empty() || (visible(text.front()) && visible(text.back()))) return text;
  static constexpr std::array<std::string_view, 7> spaces{" ",      "\t",     "\n",    "\u00a0",
                                                          "\u202f", "\u200b", "\ufeff"};
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : spaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::string quote(std::string_view cell) {
  size_t length = std::min<size_t>(cell.size(), 60);
  const auto inside_character = [&] { return (cell[length] & 0xc0) == 0x80; };
  while (length > 0 && length < cell.size() && inside_character()) --length;
  std::string shown(cell.substr(0, length));
  std::ranges::replace_if(shown, [](unsigned char byte) { return byte < ' '; }, ' ');
  return fmt::format("\"{}{}\"", shown, length < cell.size() ? "..." : "");
}

}  // namespace stepgraph::csv
