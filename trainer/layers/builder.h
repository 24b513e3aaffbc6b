#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "stepgraph/trainer/data/field.h"
#include "stepgraph/trainer/layers/layer.h"
#include "stepgraph/trainer/layers/order_graph.h"
#include "stepgraph/trainer/layers/sequence.h"
#include "stepgraph/trainer/layers/weights.h"
#include "stepgraph/trainer/stepfile/step_file.h"

namespace stepgraph::layers {

/// A model before it has weights. Its functions point into it, so it stays where it is.
struct Network {
  std::deque<Site> sites;
  Weights weights;
  Layer body;
  int kept_values = 0;                             ///< the inputs come first
  std::vector<std::vector<const Weight*>> groups;  ///< as Weights::groups gives them
};

/// Where in the tree of layers the builder is, and what the layers around hand down.
struct Place {
  std::string path;
  int node = -1;
  int* next_index = nullptr;  ///< an inline list counts on from the list around it
  bool frozen = false;
  const Value* weight_initialiser = nullptr;
  const Value* bias_initialiser = nullptr;
};

/// Turns a step file's layers into a Network, in time linear in their number.
class Builder {
 public:
  Builder(const StepFile& file, const BatchLayout& layout, int ranks, Network& network)
      : file_(file), layout_(layout), ranks_(ranks), network_(network) {}

  /// The summary has no `classes` yet, since those depend on the loss.
  ModelSummary build();

 private:
  friend class Context;  // a layer's view of the builder

  struct PendingOrder {
    const Site* later;
    std::string list_path;
    const Value* earlier;
  };

  struct Target {
    OrderGraph::Part part;
    std::string path;
  };

  Layer build_list(const Place& place, const Value& list, TensorTypes inputs);
  Layer build_group(const Place& place, const std::string& name, const Value& list,
                    const TensorTypes& inputs);

  /// The weight of the layer that `name` means for the layer at `path`.
  const Weight& tied_weight(const std::string& path, const Value& name) const;

  /// Counts inputs, weights and orders towards their limit.
  void count_links(size_t links, const Location& where);

  Site& open_site(const Place& outer, const std::string& name, const Location& where);
  void close_site(Site& site, Layer layer, const TensorTypes& consumed, const Location& where);
  std::string name_of(const Place& outer, const Value& options) const;
  Site& build_layer(const Place& outer, const Value& options, TensorTypes inputs);
  TensorTypes resolve_from(const std::string& list_path, const Value& names, Site& site);
  void note_streams(const std::string& list_path, const Value& options, const Site& site);

  Site* find_site(std::string list_path, const std::string& name, bool built_only) const;
  std::vector<std::string> visible_names(const std::string& list_path, bool built_only) const;

  Target resolve_order(const std::string& list_path, const std::string& name,
                       const Location& where);
  void resolve_orders();

  const StepFile& file_;
  const BatchLayout& layout_;
  int ranks_;
  Network& network_;
  ModelSummary summary_;
  TensorTypes inputs_;  // the layout's
  std::unordered_map<std::string, Site*> by_path_;
  std::vector<PendingOrder> pending_;
  OrderGraph order_;
  int loss_node_ = -1;
  int64_t links_ = 0;
};

/// Adds a layer that has been built, unless it only hands tensors on, and gives its outputs their
/// checksums.
void add_to_outline(const Context& layer, const std::string& path, bool has_weights,
                    TensorTypes& outputs, Outline& outline);

/// How to build each kind of layer, by its name.
std::unordered_map<std::string, std::function<Layer(Context&)>>& build_functions();

}  // namespace stepgraph::layers
