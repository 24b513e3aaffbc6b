// Files whose every failure is an error that names them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "stepgraph/support/error.h"

namespace stepgraph {

/// A whole file as read-only memory, which the system pages in as it is touched.
class MappedFile {
 public:
  /// Throws InputError. `named_at` is where the user named it.
  explicit MappedFile(const std::filesystem::path& path, const Location& named_at = {});
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

/// Writes without a buffer.
class OutputFile {
 public:
  enum class Mode : uint8_t { replace, append };

  explicit OutputFile(std::filesystem::path path, Mode mode = Mode::replace);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::string_view bytes) const;
  /// Returns once the disk has them.
  void sync() const;
  /// False if another process has locked the file. The lock ends with this object.
  bool try_lock() const;

 private:
  std::filesystem::path path_;
  int file_;
};

/// Puts the names in a folder on the disk.
void sync_folder(const std::filesystem::path& folder);

/// A reader finds the old contents or the new, whenever this process ends.
void write_atomically(const std::filesystem::path& path, std::string_view bytes);

}  // namespace stepgraph
