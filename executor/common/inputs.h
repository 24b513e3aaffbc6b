#pragma once

#include <initializer_list>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace stepgraph {

/// A step's arguments: tensors, and plain values (bools, numbers, strings). The tensors' shapes and
/// types and the plain values select the graph.
class Inputs {
 public:
  Inputs() = default;
  Inputs(std::initializer_list<c10::IValue> values) : values_(values) {}
  Inputs(const std::vector<at::Tensor>& tensors) : values_(tensors.begin(), tensors.end()) {}

  void push_back(c10::IValue value) { values_.push_back(std::move(value)); }

  size_t size() const { return values_.size(); }
  const c10::IValue& operator[](size_t index) const { return values_.at(index); }
  auto begin() const { return values_.begin(); }
  auto end() const { return values_.end(); }

  /// The arguments that are tensors.
  std::vector<at::Tensor> tensors() const {
    std::vector<at::Tensor> found;
    found.reserve(values_.size());
    for (const c10::IValue& value : values_) {
      if (value.isTensor()) found.push_back(value.toTensor());
    }
    return found;
  }

 private:
  std::vector<c10::IValue> values_;
};

/// Where an executor gets its inputs when `replay` is given none. A step may take several batches,
/// each of which is one replay.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  virtual Inputs next_inputs() = 0;
  /// A batch of each kind that `next_inputs` gives. The first ends the usual step.
  virtual std::vector<Inputs> examples() const = 0;
  virtual bool ends_step(const Inputs& inputs) const = 0;
  /// Comes before the replay that ends a step, and before the optimizers' settings are read.
  virtual void begin_step() = 0;
};

}  // namespace stepgraph
