// Tells the columns of words from those of numbers.
#pragma once

#include <string_view>
#include <vector>

#include "stepgraph/trainer/data/csv/header.h"

namespace stepgraph::csv {

/// Each category is an input of its own, so an input column may have only so many.
inline constexpr size_t most_categories = 1000;
inline constexpr size_t most_words = size_t{1} << 17;  ///< in labels, and in new rows

/// Whether it is empty, or a usual mark for that, such as `NA`.
bool is_missing(std::string_view cell);

/// For each column of the file, whether it is an input or a label that holds categories: most of
/// its cells are words, or the step file says so. Throws InputError for one that has too many.
std::vector<bool> find_text_columns(const Header& header, const Columns& columns,
                                    const DataSpec& spec);

}  // namespace stepgraph::csv
