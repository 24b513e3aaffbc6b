#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "stepgraph/support/error.h"

namespace stepgraph {

/// The most that a CSV file, or all the text files together, may hold.
inline constexpr int64_t max_data_bytes = int64_t{1} << 30;

/// The file's `plain_text`. `named_at` is where the user named it.
std::string read_text_file(const std::filesystem::path& path, const Location& named_at);

}  // namespace stepgraph
