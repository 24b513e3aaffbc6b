#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/trainer/layers/layer.h"
#include "stepgraph/trainer/stepfile/syntax/type.h"
#include "stepgraph/trainer/stepfile/syntax/value.h"

namespace stepgraph::layers {

/// A parameter or a buffer, under one name.
struct Weight {
  std::string name;
  Shape shape;
  Role role = Role::weight;
  bool frozen = false;
  bool autocast = false;               ///< its layer uses it only where autocast casts it
  const Value* initialiser = nullptr;  ///< from `init:`. It is read only until `allocate` ends.
  const Weight* tied_to = nullptr;
  at::Tensor tensor;

  const Weight& owner() const { return tied_to != nullptr ? *tied_to : *this; }
  bool is_buffer() const { return role == Role::buffer || role == Role::counter; }
  bool is_parameter() const { return !is_buffer() && tied_to == nullptr; }
  bool is_trainable() const { return is_parameter() && !frozen; }
};

/// The table of `init:`.
Type init_table();

/// A model's weights in PyTorch's order. They are declared first, and take no memory until later.
class Weights {
 public:
  const Weight& declare(Weight weight, const Location& where);
  /// `initialise` fills the weights that were declared since the last call.
  void end_layer(std::function<void()> initialise);

  const Weight* find(const std::string& name) const;
  const std::deque<Weight>& all() const { return weights_; }
  int64_t parameters() const { return parameters_; }
  int64_t trainable() const { return trainable_; }

  /// The trainable weights of each of the optimizer's groups, and last those of none.
  std::vector<std::vector<const Weight*>> groups(const OptimizerSpec& optimizer) const;

  void allocate(const ModelOptions& options, bool channels_last);
  void convert(at::ScalarType type);

 private:
  void allocate_layer(size_t first, size_t last, const std::function<void()>& initialise);

  std::deque<Weight> weights_;
  std::unordered_map<std::string, const Weight*> by_name_;
  std::vector<std::pair<size_t, std::function<void()>>> layer_ends_;
  int64_t parameters_ = 0;
  int64_t trainable_ = 0;
};

}  // namespace stepgraph::layers
