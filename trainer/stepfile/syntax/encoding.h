// Turns the bytes of a text file into text, however an editor has saved it.
#pragma once

#include <optional>
#include <string>

#include "stepgraph/support/error.h"

namespace stepgraph {

/// Drops a byte-order mark, and turns UTF-16 and UTF-32 into UTF-8 and every line ending into "\n".
/// Other bytes stay as they are. Nothing if it is not text, and InputError if it is damaged.
std::optional<std::string> plain_text(std::string bytes, const Location& file);

/// `text` if it is UTF-8, else `text` read as Windows-1252, which spreadsheets save by default.
std::string as_utf8(std::string text);

}  // namespace stepgraph
