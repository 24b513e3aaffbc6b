// What timing has found or chosen: a call's time, a matmul's algorithm, a step's topology. An entry
// holds for one kind of GPU, one cuBLASLt and one version of the device code. It is kept on disk,
// and for the process, so that a choice stays the same where the disk cannot be written.
#pragma once

#include <array>
#include <bit>
#include <optional>
#include <string>

#include "stepgraph/kernels/disk_cache.h"

namespace stepgraph {

class AutotuneCache {
 public:
  /// For the current GPU.
  AutotuneCache();

  std::optional<std::string> find(const std::string& key) const;
  void store(const std::string& key, const std::string& value) const;

  /// The same for plain data.
  template <typename T>
  std::optional<T> find_plain(const std::string& key) const {
    const std::optional<std::string> found = find(key);
    if (!found || found->size() != sizeof(T)) return std::nullopt;
    std::array<char, sizeof(T)> bytes{};
    found->copy(bytes.data(), bytes.size());
    return std::bit_cast<T>(bytes);
  }
  template <typename T>
  void store_plain(const std::string& key, const T& value) const {
    store(key, std::string(reinterpret_cast<const char*>(&value), sizeof(T)));
  }

 private:
  std::optional<std::filesystem::path> folder_;
  std::string platform_;
};

}  // namespace stepgraph
