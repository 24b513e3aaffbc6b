#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/trainer/layers/model.h"
#include "stepgraph/trainer/stepfile/syntax/type.h"
#include "stepgraph/trainer/stepfile/syntax/value.h"

// All that a kind of layer needs. The kinds are in kinds/.
namespace stepgraph::layers {

using Shape = std::vector<int64_t>;
using Tensors = std::vector<at::Tensor>;

/// What is known of a tensor before there is one.
struct TensorType {
  Shape shape;                     ///< of one row
  std::optional<int64_t> classes;  ///< set for whole numbers, as in Field
  int producer = -1;               ///< the builder fills in this and the rest
  bool trainable = false;          ///< whether it depends on a weight that is not frozen
  uint32_t checksum = 0;           ///< as in the Outline
};
using TensorTypes = std::vector<TensorType>;

/// `[rows, 3, 32, 32]`
std::string describe(const Shape& row);

/// One run through the model.
struct Pass {
  const ModelOptions& options;
  bool training = false;
  bool dropout = false;
  std::vector<Tensors> kept;  ///< the values that a `from:` names
};

using Forward = std::function<Tensors(Tensors, Pass&)>;

struct Layer {
  TensorTypes outputs;
  Forward forward;
  /// Fills its parameters and buffers, which are on the CPU then.
  std::function<void()> initialise;
};

/// A layer from one tensor to one. `function` may take the Pass as well.
template <typename Function>
Layer unary(TensorType output, Function function, std::function<void()> initialise = {}) {
  auto forward = [function = std::move(function)](Tensors x, [[maybe_unused]] Pass& pass) {
    if constexpr (std::is_invocable_v<Function, at::Tensor>) {
      x[0] = function(x[0]);
    } else {
      x[0] = function(x[0], pass);
    }
    return x;
  };
  return {{std::move(output)}, std::move(forward), std::move(initialise)};
}

/// Which part of `init:` sets a parameter.
enum class Role : uint8_t { weight, bias, buffer, counter };

class Builder;
struct Place;

/// What one layer of a step file is built from.
class Context {
 public:
  Context(Builder& builder, Place& place, const Value& options, TensorTypes inputs)
      : builder_(builder), place_(place), options_(options), inputs_(std::move(inputs)) {}

  const Value& options() const { return options_; }
  const Value& operator[](std::string_view key) const { return options_[key]; }
  const StepFile& file() const;
  int ranks() const;
  Traits& traits();

  /// Throws InputError at the layer, or at `key` if the file gives it.
  [[noreturn]] void fail(const std::string& message, std::string_view key = {}) const;

  const TensorTypes& inputs() const { return inputs_; }
  /// The one input.
  const TensorType& input() const;
  /// The row shape of the one input, which must be floating-point.
  const Shape& floats() const;
  /// Likewise, where a row must have `fewest` to `most` dimensions, such as `example`.
  const Shape& floats(size_t fewest, size_t most, std::string_view example) const;
  void require_floats() const;

  /// `dim` counts as in PyTorch, with the rows as 0. Returns a place in a row of `rank` dimensions.
  int64_t axis(const Value& dim, size_t rank) const;

  /// Says that autocast casts all the parameters that it is about to declare. Shards of those are
  /// then gathered in 16 bits.
  void autocast_parameters() { autocasts_ = true; }
  /// Declares a parameter or buffer. The reference lasts, and holds a tensor from `initialise` on.
  const at::Tensor& declare(const std::string& name, Shape shape, Role role);
  /// An undefined tensor unless `wanted`.
  const at::Tensor& declare_if(bool wanted, const std::string& name, Shape shape, Role role);
  /// Whether it has declared a parameter that is not frozen, or tied one.
  bool trains() const { return trains_; }
  /// The shape of the weight that the layer's `tie:` names.
  const Shape& tied_shape() const;

  /// Builds a list of layers, with names directly under this layer's.
  Layer nested(const Value& list, const TensorTypes& inputs);
  /// Builds a list of layers under a further name.
  Layer group(const std::string& name, const Value& list, const TensorTypes& inputs);

  /// The tensors that the layer's own calls read: its inputs, or what its lists give.
  const TensorTypes& consumed() const { return nested_outputs_ ? *nested_outputs_ : inputs_; }
  /// For a layer with lists: its own calls read these too.
  void consume(const TensorTypes& types);

 private:
  Builder& builder_;
  Place& place_;
  const Value& options_;
  TensorTypes inputs_;
  std::optional<TensorTypes> nested_outputs_;
  bool trains_ = false;
  bool autocasts_ = false;
};

/// Registers a kind of layer, for the parser, the schema and the builder. Define one as a constant.
struct Kind {
  /// `shorthand` is the key whose value may stand for all options, as in `linear: 128`.
  Kind(const std::string& name, std::string help, std::vector<Key> keys, std::string shorthand,
       std::function<Layer(Context&)> build);
};

/// The number of a dimension, for Context::axis.
Type dim_type();
Key dim_key(std::string name, const std::string& fallback);

/// What PyTorch's linear layers and convolutions start from.
void initialise_affine(const at::Tensor& weight, const at::Tensor& bias);
/// The standard deviation of Xavier's initialisation.
double xavier_deviation(const at::Tensor& weight);

}  // namespace stepgraph::layers
