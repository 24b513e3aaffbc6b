#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "stepgraph/support/error.h"

namespace stepgraph::layers {

/// What must come before what, from data flow and `after:`, so that a cycle can be named in the
/// step file's words. The scheduler finds those that depend on what a bucket holds.
class OrderGraph {
 public:
  /// A layer's forward calls, or its backward calls.
  struct Part {
    int layer = 0;
    bool backward = false;
  };

  /// `outer` is the layer that holds it, or -1. A layer with no name is left out of messages.
  int add_layer(std::string name, int outer);
  void add_flow(int producer, int consumer);
  /// A bucket is reduced once backward has left the `loss`, and buckets keep their order.
  Part bucket(int64_t index, int loss);
  void add_order(Part later, Part earlier, const Location& where);

  /// Throws InputError at an `after:` that closes a cycle.
  void check() const;

 private:
  struct Edge {
    int to = 0;
    int order = -1;  ///< in `orders_`
  };

  void connect(int from, int to, int order = -1) { edges_[from].push_back({to, order}); }
  [[noreturn]] void report(std::vector<Edge> cycle) const;

  std::vector<std::string> names_;
  std::vector<std::vector<Edge>> edges_;
  std::vector<Location> orders_;
  std::map<int64_t, int> buckets_;
};

}  // namespace stepgraph::layers
