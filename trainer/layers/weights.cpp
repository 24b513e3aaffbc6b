#include "stepgraph/trainer/layers/weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>
#include <unistd.h>

#include "stepgraph/executor/optim/sharded_parameters.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"

namespace stepgraph::layers {
namespace {

using namespace types;

double fan_in(const at::Tensor& weight) {
  return static_cast<double>(weight.numel()) / static_cast<double>(weight.size(0));
}

double fan_out(const at::Tensor& weight) {
  return static_cast<double>(weight.numel()) / static_cast<double>(weight.size(1));
}

void fill_uniform(const at::Tensor& tensor, double bound) {
  tensor.uniform_(-bound, bound);
}

bool needs_fans(const std::string& type) {
  return type.starts_with("xavier") || type.starts_with("kaiming");
}

Type initialiser_table() {
  constexpr double largest = 1e30;  // well within float32
  Type amount = non_negative();
  amount.most = largest;
  Type level = amount;
  level.least = -largest;
  return table(
      {required("type",
                choice({"zeros", "ones", "constant", "normal", "uniform", "xavier_uniform",
                        "xavier_normal", "kaiming_uniform", "kaiming_normal"}),
                "A function of torch.nn.init, such as zeros or normal."),
       key("value", level, "The constant.", "0").only_for({"constant"}),
       key("mean", level, "The mean.", "0").only_for({"normal"}),
       key("std", amount, "The standard deviation.", "1").only_for({"normal"}),
       key("bound", amount, "Values lie from -bound to bound.", "1").only_for({"uniform"})},
      "type");
}

void apply_initialiser(const Value& initialiser, const at::Tensor& tensor) {
  const std::string& type = initialiser["type"].text;
  if (needs_fans(type)) {
    const double deviation = type.starts_with("xavier")
                                 ? xavier_deviation(tensor)
                                 : std::numbers::sqrt2 / std::sqrt(fan_in(tensor));
    if (type.ends_with("normal")) {
      tensor.normal_(0, deviation);
    } else {
      fill_uniform(tensor, std::numbers::sqrt3 * deviation);
    }
  } else if (type == "normal") {
    tensor.normal_(initialiser["mean"].number, initialiser["std"].number);
  } else if (type == "uniform") {
    fill_uniform(tensor, initialiser["bound"].number);
  } else {
    tensor.fill_(type == "ones" ? 1 : initialiser["value"].number);
  }
}

bool selects(const GroupSpec& group, const Weight& weight) {
  const int64_t dims = std::ssize(weight.shape);
  if (dims < group.min_dims.value_or(dims) || dims > group.max_dims.value_or(dims)) return false;
  return group.match.empty() || std::ranges::any_of(group.match, [&](const std::string& glob) {
           return fnmatch(glob.c_str(), weight.name.c_str(), 0) == 0;
         });
}

void set_tensor(Weight& weight, const at::Tensor& tensor) {
  weight.tensor = weight.tied_to != nullptr ? weight.tied_to->tensor : tensor;
  if (weight.is_trainable()) weight.tensor.set_requires_grad(true);
}

}  // namespace

double xavier_deviation(const at::Tensor& weight) {
  return std::sqrt(2.0 / (fan_in(weight) + fan_out(weight)));
}

void initialise_affine(const at::Tensor& weight, const at::Tensor& bias) {
  // kaiming_uniform_ with a slope of sqrt(5), in PyTorch's steps so that it rounds alike.
  const double slope = std::sqrt(5.0);
  const double gain = std::sqrt(2.0 / (1 + (slope * slope)));
  fill_uniform(weight, std::numbers::sqrt3 * (gain / std::sqrt(fan_in(weight))));
  if (bias.defined()) fill_uniform(bias, 1 / std::sqrt(fan_in(weight)));
}

Type init_table() {
  return table({key("weight", initialiser_table(),
                    "For weights. On a list of layers: for those of two or more dimensions."),
                key("bias", initialiser_table(), "For biases.")});
}

const Weight& Weights::declare(Weight weight, const Location& where) {
  const int64_t count = count_elements(weight.shape);
  if (count > limits::parameters - parameters_ && weight.tied_to == nullptr) {
    throw InputError(where,
                     fmt::format("with {} of shape {}, the model passes the limit of {} "
                                 "parameters. Make it smaller.",
                                 weight.name, format_shape(weight.shape), limits::parameters));
  }
  const Value* initialiser = weight.initialiser;
  if (initialiser != nullptr && weight.shape.size() < 2 &&
      needs_fans((*initialiser)["type"].text)) {
    throw InputError(initialiser->where,
                     fmt::format("this is for matrices, but {} has the shape {}. Choose another.",
                                 weight.name, format_shape(weight.shape)));
  }
  if (weight.is_parameter()) parameters_ += count;
  if (weight.is_trainable()) trainable_ += count;
  const Weight& added = weights_.emplace_back(std::move(weight));
  by_name_.emplace(added.name, &added);
  return added;
}

void Weights::end_layer(std::function<void()> initialise) {
  if (weights_.size() == (layer_ends_.empty() ? 0 : layer_ends_.back().first)) return;
  if (!initialise)
    throw Error("the layer that declares " + weights_.back().name + " does not initialise it");
  layer_ends_.emplace_back(weights_.size(), std::move(initialise));
}

const Weight* Weights::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

std::vector<std::vector<const Weight*>> Weights::groups(const OptimizerSpec& optimizer) const {
  if (trainable_ == 0) {
    throw InputError(optimizer.where,
                     parameters_ == 0
                         ? "the model has no parameters to train. Remove the optimizer."
                         : "every parameter is frozen. Unfreeze a layer, or remove the optimizer.");
  }
  std::vector<std::vector<const Weight*>> groups(optimizer.groups.size() + 1);
  std::vector<std::string> names;
  for (const Weight& weight : weights_) {
    if (!weight.is_trainable()) continue;
    const auto group = std::ranges::find_if(
        optimizer.groups, [&](const GroupSpec& spec) { return selects(spec, weight); });
    groups[group - optimizer.groups.begin()].push_back(&weight);
    names.push_back(weight.name);
  }
  for (size_t i = 0; i < optimizer.groups.size(); ++i) {
    if (!groups[i].empty()) continue;
    constexpr size_t most_shown = 12;
    const bool more = names.size() > most_shown;
    names.resize(std::min(names.size(), most_shown));
    throw InputError(optimizer.groups[i].where,
                     fmt::format("this group takes no parameter: none matches, or those that do "
                                 "are frozen or in an earlier group. Change or remove it. The "
                                 "parameters are {}{}.",
                                 fmt::join(names, ", "), more ? ", and more" : ""));
  }
  return groups;
}

void Weights::allocate_layer(size_t first, size_t last, const std::function<void()>& initialise) {
  // A tied weight draws too, as the module would before its weight is replaced.
  for (size_t i = first; i < last; ++i) {
    Weight& weight = weights_[i];
    weight.tensor = at::empty(weight.shape, weight.role == Role::counter ? at::kLong : at::kFloat);
  }
  initialise();
  for (size_t i = first; i < last; ++i) {
    const Value* initialiser = std::exchange(weights_[i].initialiser, nullptr);
    if (initialiser != nullptr) apply_initialiser(*initialiser, weights_[i].tensor);
  }
}

void Weights::allocate(const ModelOptions& options, bool channels_last) {
  const at::Device device = options.device;
  const int64_t bytes = parameters_ * int64_t{sizeof(float)};
  const auto too_large = [&] {
    return OutOfMemoryError(
        fmt::format("the model's weights need {}, more than {} has to give. "
                    "Make the model smaller.",
                    format_bytes(bytes), device.is_cpu() ? "this machine" : "the GPU"));
  };
  // The kernel would grant the memory, and end the process when it is filled.
  if (device.is_cpu() && bytes > sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)) throw too_large();
  size_t next = 0;
  try {
    for (const auto& [end, initialise] : layer_ends_) {
      allocate_layer(next, end, initialise);
      for (; next < end; ++next) {
        at::Tensor tensor = weights_[next].tensor;
        if (channels_last && tensor.dim() == 4) {
          tensor = tensor.to(tensor.options(), false, false, at::MemoryFormat::ChannelsLast);
        }
        set_tensor(weights_[next], weights_[next].tied_to != nullptr ? tensor : tensor.to(device));
        if (options.shards && weights_[next].is_parameter())
          options.shards->add(weights_[next].tensor);
      }
    }
  } catch (const c10::OutOfMemoryError&) {
    throw too_large();
  }
}

void Weights::convert(at::ScalarType type) {
  for (Weight& weight : weights_) {
    if (weight.role != Role::counter) set_tensor(weight, weight.tensor.detach().to(type));
  }
}

}  // namespace stepgraph::layers
