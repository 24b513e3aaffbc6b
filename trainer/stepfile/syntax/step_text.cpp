#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>

#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/stepfile/syntax/encoding.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"
#include "stepgraph/trainer/stepfile/syntax/node.h"

namespace stepgraph {
namespace {

std::string read_bytes(const std::filesystem::path& path, const Location& where) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    throw InputError(where, "this is a folder. Name a step file in it.");
  }
  std::ifstream stream(path, std::ios::binary);
  if (!stream) {
    throw InputError(
        where, fmt::format("cannot open the step file: {}. Check the path.", std::strerror(errno)));
  }
  std::string bytes;
  for (std::array<char, 4096> piece{}; stream && std::ssize(bytes) <= limits::file_bytes;) {
    stream.read(piece.data(), piece.size());
    bytes.append(piece.data(), stream.gcount());
  }
  if (std::ssize(bytes) > limits::file_bytes) {
    throw InputError(where, fmt::format("a step file may be at most {}. Use `repeat` for layers "
                                        "that recur, and keep data in files of its own.",
                                        format_bytes(limits::file_bytes)));
  }
  return bytes;
}

}  // namespace

std::string read_step_text(const std::filesystem::path& path) {
  const Location where{path.string()};
  std::optional<std::string> text = plain_text(read_bytes(path, where), where);
  if (!text) throw InputError(where, "this is not a text file. A step file is YAML.");
  return std::move(*text);
}

}  // namespace stepgraph
