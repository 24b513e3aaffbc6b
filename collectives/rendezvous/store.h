#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace c10d {
class Store;
}

namespace stepgraph {

/// A connection to a c10d::Store. Calls throw CollectiveError once the store is gone, and block
/// for as long as its host is suspended.
class Store {
 public:
  /// The store refuses values over 8 MiB.
  static constexpr size_t largest_value = size_t{4} << 20;

  /// Starts a store that lives as long as the result. On a loopback `host` it listens nowhere else,
  /// and port 0 takes a free one.
  static Store host(const std::string& host, int port);
  static Store connect(const std::string& host, int port, std::chrono::milliseconds timeout);

  /// Another connection to it.
  static Store clone(c10d::Store& store);

  int port() const { return port_; }

  void set(const std::string& key, std::string_view value) const;
  std::string get(const std::string& key) const;
  int64_t add(const std::string& key, int64_t amount) const;
  bool has(const std::vector<std::string>& keys) const;
  void erase(const std::string& key) const;
  int64_t key_count() const;

 private:
  Store(std::shared_ptr<c10d::Store> store, std::string name, int port);

  std::shared_ptr<c10d::Store> store_;
  std::string name_;
  int port_;
};

}  // namespace stepgraph
