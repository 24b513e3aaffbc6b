#include "stepgraph/trainer/layers/layer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/layers/builder.h"
#include "stepgraph/trainer/layers/weights.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"
#include "stepgraph/trainer/stepfile/syntax/node.h"

namespace stepgraph::layers {
namespace {

std::vector<Key> make_common_keys() {
  using namespace types;
  const Type names = one_or_list(text(), limits::layers);
  std::vector<Key> keys{
      key("name", name(), "Stands for the layer's number in its path and its parameters' names."),
      key("from", names, "The earlier layers or inputs that it takes. By default the one before."),
      key("frozen", boolean(), "Whether its parameters stay as they are."),
      key("init", init_table(), "What its parameters start from, in place of PyTorch's default."),
      key("stream", text(), "For the custom topology: the stream of its forward and backward."),
      key("after", names, "For the custom topology: what must end before it starts."),
  };
  for (Key& common : keys) common.shared = true;
  return keys;
}

}  // namespace

std::unordered_map<std::string, std::function<Layer(Context&)>>& build_functions() {
  static std::unordered_map<std::string, std::function<Layer(Context&)>> functions;
  return functions;
}

Kind::Kind(const std::string& name, std::string help, std::vector<Key> keys, std::string shorthand,
           std::function<Layer(Context&)> build) {
  static const std::vector<Key> common_keys = make_common_keys();
  keys.insert(keys.end(), common_keys.begin(), common_keys.end());
  layer_tables().emplace(
      name, types::key(name, types::table(std::move(keys), std::move(shorthand)), std::move(help)));
  build_functions().emplace(name, std::move(build));
}

Type dim_type() {
  return types::integer(-limits::dimensions, limits::dimensions);
}

Key dim_key(std::string name, const std::string& fallback) {
  return types::key(std::move(name), dim_type(),
                    "A dimension as PyTorch counts: the rows are 0, and the last is -1.", fallback);
}

std::string describe(const Shape& row) {
  return fmt::format("[rows{}{}]", row.empty() ? "" : ", ", fmt::join(row, ", "));
}

const StepFile& Context::file() const {
  return builder_.file_;
}

int Context::ranks() const {
  return builder_.ranks_;
}

Traits& Context::traits() {
  return builder_.summary_.traits;
}

void Context::fail(const std::string& message, std::string_view key) const {
  throw InputError(options_.where_of(key), message);
}

const TensorType& Context::input() const {
  if (inputs_.size() != 1) {
    fail(fmt::format("this layer takes one tensor, but gets {}. Name one with `from`, or join "
                     "them first, as with `concat`.",
                     inputs_.size()),
         "from");
  }
  return inputs_[0];
}

void Context::require_floats() const {
  for (const TensorType& type : inputs_) {
    if (type.classes) {
      fail(
          fmt::format("this layer takes floating-point numbers, but gets whole numbers {}. Put an "
                      "`embedding` before it, or list an array of amounts in data.numbers.",
                      describe(type.shape)));
    }
  }
}

const Shape& Context::floats() const {
  const TensorType& type = input();
  require_floats();
  return type.shape;
}

const Shape& Context::floats(size_t fewest, size_t most, std::string_view example) const {
  const Shape& shape = floats();
  if (shape.size() < fewest || shape.size() > most) {
    fail(fmt::format("this layer takes {}, but gets {}. Put a `reshape` before it.", example,
                     describe(shape)));
  }
  return shape;
}

int64_t Context::axis(const Value& dim, size_t rank) const {
  const auto count = static_cast<int64_t>(rank);
  const int64_t axis = dim.integer < 0 ? dim.integer + count : dim.integer - 1;
  if (axis >= 0 && axis < count) return axis;
  const std::string advice = count == 0
                                 ? "Put a `reshape` before it."
                                 : fmt::format("Use 1 to {0}, or -{0} to -1 from the end.", count);
  throw InputError(dim.where.key.empty() ? options_.where : dim.where,
                   fmt::format("dimension {} does not fit the input {}, whose rows are dimension 0 "
                               "and stay there. {}",
                               dim.integer, describe(inputs_[0].shape), advice));
}

const Shape& Context::tied_shape() const {
  return builder_.tied_weight(place_.path, options_["tie"]).shape;
}

const at::Tensor& Context::declare(const std::string& name, Shape shape, Role role) {
  Weight weight{join_path(place_.path, name), std::move(shape), role, place_.frozen, autocasts_};
  const bool own_initialiser = options_["init"].find("weight") != nullptr;
  if (role == Role::bias) weight.initialiser = place_.bias_initialiser;
  if (role == Role::weight && options_.find("tie") != nullptr) {
    const Weight& owner = builder_.tied_weight(place_.path, options_["tie"]);
    if (owner.shape != weight.shape) {
      fail(fmt::format("this layer's weight is {}, but {} is {}. Make the sizes agree.",
                       format_shape(weight.shape), owner.name, format_shape(owner.shape)),
           "tie");
    }
    if (own_initialiser || (weight.frozen && !owner.frozen)) {
      fail(fmt::format(
               "the weight is {}, so that layer's `init` and `frozen` count. Set them there.",
               owner.name),
           "tie");
    }
    weight.tied_to = &owner;
  } else if (role == Role::weight && (own_initialiser || weight.shape.size() > 1)) {
    weight.initialiser = place_.weight_initialiser;
  }
  trains_ = trains_ || weight.owner().is_trainable();
  builder_.count_links(1, options_.where);
  return builder_.network_.weights.declare(std::move(weight), options_.where).tensor;
}

const at::Tensor& Context::declare_if(bool wanted, const std::string& name, Shape shape,
                                      Role role) {
  static const at::Tensor undefined;
  return wanted ? declare(name, std::move(shape), role) : undefined;
}

void Context::consume(const TensorTypes& types) {
  if (!nested_outputs_) nested_outputs_.emplace();
  nested_outputs_->insert(nested_outputs_->end(), types.begin(), types.end());
}

Layer Context::nested(const Value& list, const TensorTypes& inputs) {
  Layer layer = builder_.build_list(place_, list, inputs);
  consume(layer.outputs);
  return layer;
}

Layer Context::group(const std::string& name, const Value& list, const TensorTypes& inputs) {
  Layer layer = builder_.build_group(place_, name, list, inputs);
  consume(layer.outputs);
  return layer;
}

}  // namespace stepgraph::layers
