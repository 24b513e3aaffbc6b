#include "stepgraph/kernels/disk_cache.h"

#include <fstream>
#include <random>
#include <sstream>

#include <fmt/format.h>

#include "stepgraph/support/checksum.h"

namespace stepgraph {
namespace {

constexpr size_t digest_length = 16;

std::string digest(const std::string& bytes) {
  return fmt::format("{:016x}", crc64(bytes));
}

}  // namespace

// An entry is a digest of key and value, then the value.
std::optional<std::string> DiskCache::find(const std::string& key) const {
  if (!folder_) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(*folder_ / digest(key), std::ios::binary).rdbuf();
  const std::string entry = std::move(contents).str();
  if (entry.size() < digest_length) return std::nullopt;
  std::string value = entry.substr(digest_length);
  if (!entry.starts_with(digest(key + value))) return std::nullopt;
  return value;
}

void DiskCache::store(const std::string& key, const std::string& value) const {
  if (!folder_) return;
  std::error_code ignored;
  std::filesystem::create_directories(*folder_, ignored);
  const auto draft = *folder_ / fmt::format("{}.{:x}", digest(key), std::random_device()());
  if (std::ofstream(draft, std::ios::binary) << digest(key + value) << value << std::flush) {
    std::filesystem::rename(draft, *folder_ / digest(key), ignored);
  }
  std::filesystem::remove(draft, ignored);
}

}  // namespace stepgraph
