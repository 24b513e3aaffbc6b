#include "stepgraph/trainer/data/text_file.h"

#include <cerrno>
#include <fstream>
#include <optional>
#include <system_error>
#include <utility>

#include <fmt/format.h>

#include "stepgraph/support/text.h"
#include "stepgraph/trainer/stepfile/syntax/encoding.h"

namespace stepgraph {

std::string read_text_file(const std::filesystem::path& path, const Location& named_at) {
  const auto refuse = [&](const std::string& why) {
    return InputError(named_at, fmt::format("cannot read {}: {}", path.string(), why));
  };
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) throw refuse("it is a folder. Name a file.");
  const auto size = static_cast<int64_t>(std::filesystem::file_size(path, error));
  if (error) throw refuse(error.message() + ". Name a plain file that you can read.");
  if (size > max_data_bytes) {
    throw refuse(fmt::format(
        "it holds {}, and the limit is {}. Save it as .npy, or read text with `tokens: uint8`.",
        format_bytes(size), format_bytes(max_data_bytes)));
  }
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), size)) {
    throw refuse(std::generic_category().message(errno) + ". Check its permissions.");
  }
  std::optional<std::string> text = plain_text(std::move(bytes), {path});
  if (!text) {
    throw InputError({path},
                     "the file is not text: it has zero bytes. Unpack an archive first, export a "
                     "spreadsheet as CSV, and for tokens give their type in data.tokens.");
  }
  return std::move(*text);
}

}  // namespace stepgraph
