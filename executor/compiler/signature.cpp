#include "stepgraph/executor/compiler/signature.h"

#include <algorithm>
#include <ranges>

#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"

namespace stepgraph {
namespace {

bool is_plain_tensor(const c10::IValue& value) {
  if (!value.isTensor()) return false;
  const at::Tensor& tensor = value.toTensor();
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.requires_grad();
}

}  // namespace

Signature::Signature(const Inputs& example) {
  for (const c10::IValue& value : example) {
    expected_.push_back(expect(value));
    if (is_plain_tensor(value) || value.isBool() || value.isInt() || value.isDouble() ||
        value.isString() || value.isNone()) {
      continue;
    }
    throw InputError(fmt::format(
        "Input {} is {}. Pass dense tensors that need no gradient, bools, numbers and strings.",
        expected_.size() - 1, describe(expected_.back())));
  }
}

Signature::Expected Signature::expect(const c10::IValue& value) {
  if (!is_plain_tensor(value)) return {.value = value};
  return {.type = value.toTensor().scalar_type(), .sizes = value.toTensor().sizes().vec()};
}

std::string Signature::describe(const Expected& expected) {
  if (expected.type) {
    return fmt::format("a {} tensor of shape {}", c10::getDtypeNames(*expected.type).first,
                       format_shape(expected.sizes));
  }
  if (!expected.value.isTensor())
    return c10::str("the ", expected.value.tagKind(), " ", expected.value);
  return expected.value.toTensor().defined() && expected.value.toTensor().requires_grad()
             ? "a tensor that requires a gradient"
             : "an undefined, sparse or nested tensor";
}

std::vector<size_t> Signature::differences(const Inputs& inputs, size_t most) const {
  std::vector<size_t> found;
  if (inputs.size() != expected_.size()) found.assign(inputs.size() + 1, inputs.size());
  for (size_t i = 0;
       i < expected_.size() && inputs.size() == expected_.size() && found.size() < most; ++i) {
    const Expected& expected = expected_[i];
    const c10::IValue& value = inputs[i];
    const bool same = expected.type
                          ? is_plain_tensor(value) &&
                                value.toTensor().scalar_type() == *expected.type &&
                                value.toTensor().sizes() == at::IntArrayRef(expected.sizes)
                          : !value.isTensor() && value == expected.value;
    if (!same) found.push_back(i);
  }
  return found;
}

void Selector::add(Signature signature, size_t variant, std::function<bool()> holds) {
  entries_.push_back({std::move(signature), variant, std::move(holds)});
}

std::optional<size_t> Selector::find(const Inputs& inputs) const {
  for (const auto& [signature, variant, holds] : entries_) {
    if (signature.matches(inputs) && (!holds || holds())) return variant;
  }
  return std::nullopt;
}

std::optional<size_t> Selector::find_unguarded(const Inputs& inputs) const {
  for (const Entry& entry : std::views::reverse(entries_)) {
    if (entry.signature.matches(inputs)) return entry.variant;
  }
  return std::nullopt;
}

std::string Selector::explain(const Inputs& inputs, const std::vector<std::string>& names) const {
  constexpr std::string_view advice = "To add a graph for such inputs, call prepare with them.";
  if (entries_.empty())
    return "The executor has no graph, since compiling it again has failed. Make a new one.";
  const auto differences = [&](const Entry& entry) {
    return entry.signature.differences(inputs, inputs.size());
  };
  const Entry& closest = *std::ranges::min_element(
      entries_, {}, [&](const Entry& entry) { return differences(entry).size(); });
  const std::vector<Signature::Expected>& expected = closest.signature.expected_;
  const size_t index = differences(closest).at(0);
  if (index == inputs.size()) {
    return fmt::format("There are {} inputs, and the step was compiled for {}. {}", index,
                       expected.size(), advice);
  }
  return fmt::format("Input {} is {}, and the step was compiled for {}. {}",
                     names.empty() ? std::to_string(index) : names[index],
                     Signature::describe(Signature::expect(inputs[index])),
                     Signature::describe(expected[index]), advice);
}

}  // namespace stepgraph
