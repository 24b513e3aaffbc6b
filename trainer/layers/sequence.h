// Runs the layers of a list one after another.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "stepgraph/trainer/layers/layer.h"
#include "stepgraph/trainer/layers/weights.h"

namespace stepgraph::layers {

/// A layer in its list.
struct Site {
  std::string name;  ///< empty for an inline list
  std::string path;
  int node = -1;        ///< in the OrderGraph
  TensorTypes outputs;  ///< empty until it is built
  Forward forward;
  std::vector<int> sources;  ///< its `from:`, as places in Pass::kept
  int kept_at = -1;
  bool trains = false;  ///< its own calls use a weight that is not frozen
  /// The places, among all weights, of those that it and the layers inside it have declared.
  size_t first_weight = 0;
  size_t end_of_weights = 0;
  bool has_own_weights = false;
};

/// Where the parameters are sharded, neighbours are gathered together, up to `bucket_bytes`.
Layer in_sequence(const std::vector<const Site*>& sites, const Weights& weights,
                  int64_t bucket_bytes);

}  // namespace stepgraph::layers
