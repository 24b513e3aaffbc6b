#include "stepgraph/executor/common/distance.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>
#include <numeric>
#include <unordered_map>

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "stepgraph/graphs/tensors/host_copies.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

using Tensors = std::vector<NamedTensor>;

constexpr double infinity = std::numeric_limits<double>::infinity();

at::Tensor as_real_vector(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  return (tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor).reshape(-1);
}

// The step of Adam is a moment over the root of another, and each carries the gradient's error.
// It counts from the decayed weight, since the decay may cancel the step and leave its error.
at::Tensor explained_error(const Pair& pair, double epsilon) {
  at::Tensor rounded_away = 2 * epsilon * pair.expected.abs();
  if (!pair.actual_moment.defined()) return rounded_away;
  const at::Tensor share =
      ((pair.actual_moment - pair.expected_moment) / pair.expected_moment).abs_().nan_to_num_(0);
  const at::Tensor decayed = pair.start * pair.shrink;
  const at::Tensor step =
      at::maximum((pair.actual - decayed).abs_(), (pair.expected - decayed).abs_());
  return rounded_away + 2 * share.clamp_max_(1) * step;
}

at::Tensor inner_products_of_chunk(const Pair& pair, double epsilon) {
  const auto& [actual, expected, start, actual_moment, expected_moment, shrink] = pair;
  at::Tensor error = (actual - expected).nan_to_num_(infinity, infinity, -infinity);
  error.masked_fill_(actual.eq(expected) | (actual.isnan() & expected.isnan()), 0);
  if (start.defined()) {
    const at::Tensor explained = explained_error(pair, epsilon).nan_to_num_(0, 0);
    error = (error.abs() - explained).clamp_min_(0).copysign_(error);
  }
  error = error.to(at::kDouble);
  const at::Tensor value =
      (start.defined() ? expected - start : expected).nan_to_num(0, 0, 0).to(at::kDouble);
  return at::stack({error.square().sum(1), (error * value).sum(1), value.square().sum(1)}, 1);
}

std::array<at::Tensor, 5> vectors_of(const Pair& pair) {
  return {as_real_vector(pair.actual), as_real_vector(pair.expected), as_real_vector(pair.start),
          as_real_vector(pair.actual_moment), as_real_vector(pair.expected_moment)};
}

// Pairs that differ only in their values, and together fill a chunk at most. A model with adapters
// has a thousand small ones, and each call costs a launch.
std::vector<std::vector<size_t>> groups_of(const std::vector<Pair>& pairs) {
  std::vector<std::vector<size_t>> groups;
  std::map<std::string, size_t> open;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const auto& [actual, expected, start, actual_moment, expected_moment, shrink] = pairs[i];
    std::string kind = fmt::format("{}", shrink);
    for (const at::Tensor& each : {actual, expected, start, actual_moment, expected_moment}) {
      kind += each.defined()
                  ? fmt::format(" {} {} {}", each.toString(), each.device().str(), each.numel())
                  : " -";
    }
    size_t& group = open.try_emplace(kind, groups.size()).first->second;
    if (group < groups.size() && (std::ssize(groups[group]) + 1) * actual.numel() > chunk_size)
      group = groups.size();
    if (group == groups.size()) groups.emplace_back();
    groups[group].push_back(i);
  }
  return groups;
}

// For each of a group: error with error, error with expected, and expected with expected, as
// float64 on the device.
at::Tensor inner_products(const std::vector<Pair>& group) {
  const auto vectors = mapped(group, vectors_of);
  std::array<at::Tensor, 5> all;
  for (size_t i = 0; i < all.size(); ++i) {
    if (!vectors[0][i].defined()) continue;
    all[i] = group.size() == 1 ? vectors[0][i].unsqueeze(0)
                               : at::stack(mapped(vectors, [&](auto& each) { return each[i]; }));
  }
  const at::Tensor& actual = all[0];
  const auto options = actual.options().dtype(
      actual.is_floating_point() && std::max(actual.element_size(), all[1].element_size()) <= 4
          ? at::kFloat
          : at::kDouble);
  at::Tensor sums = at::zeros({actual.size(0), 3}, options.dtype(at::kDouble));
  for (int64_t start = 0; start < actual.size(1); start += chunk_size) {
    const auto chunk = [&](size_t i) {
      if (!all[i].defined()) return all[i];
      const at::Tensor part = all[i].slice(1, start, start + chunk_size);
      return (part.device() == actual.device() ? part : copy_on(actual.device(), part)).to(options);
    };
    sums +=
        inner_products_of_chunk({chunk(0), chunk(1), chunk(2), chunk(3), chunk(4), group[0].shrink},
                                epsilon_of(actual.scalar_type()));
  }
  return sums;
}

// Equal tensors have none, even if they are zero.
double relative_error(double error, double size) {
  return error == 0 ? 0 : error / size;
}

double norm_of_all(const std::vector<double>& norms) {
  return std::sqrt(std::inner_product(norms.begin(), norms.end(), norms.begin(), 0.0));
}

}  // namespace

double epsilon_of(at::ScalarType type) {
  if (type == at::kBFloat16) return 0x1p-7;
  if (type == at::kHalf) return 0x1p-10;
  return type == at::kFloat ? 0x1p-23 : 0x1p-52;
}

Distances distances_of(const std::vector<Pair>& pairs) {
  Distances found;
  if (pairs.empty()) return found;
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> parts;
  std::vector<size_t> rows(pairs.size());
  for (size_t row = 0; const std::vector<size_t>& group : groups_of(pairs)) {
    parts.push_back(inner_products(mapped(group, [&](size_t i) { return pairs[i]; })));
    for (const size_t i : group) rows[i] = row++;
  }
  const at::Tensor table = at::cat(parts).cpu();
  for (size_t i = 0; i < pairs.size(); ++i) {
    const double* row = table.const_data_ptr<double>() + 3 * rows[i];
    const double size = found.sizes.emplace_back(std::sqrt(row[2]));
    const double whole = found.whole.emplace_back(std::sqrt(row[0]));
    found.along.push_back(std::isinf(whole) || size == 0 ? whole : std::abs(row[1]) / size);
  }
  return found;
}

Tensors namesakes(const Tensors& actual, const Tensors& expected) {
  std::unordered_map<std::string, at::Tensor> by_name;
  for (const auto& [name, tensor] : actual) by_name.emplace(name, tensor);
  Tensors found;
  for (const NamedTensor& wanted : expected) {
    const at::Tensor& tensor = by_name[wanted.name];
    if (!tensor.defined() || tensor.sizes() != wanted.tensor.sizes()) {
      throw Error(
          fmt::format("The replay and eager disagree on whether \"{}\" exists, or on its "
                      "shape. This is a bug in stepgraph.",
                      wanted.name));
    }
    found.push_back({wanted.name, tensor});
  }
  return found;
}

Comparison compare(std::string what, const Tensors& actual, const Tensors& expected, double bound) {
  std::vector<Pair> pairs;
  for (const NamedTensor& found : namesakes(actual, expected))
    pairs.push_back({found.tensor, expected[pairs.size()].tensor});
  const auto [errors, along, sizes] = distances_of(pairs);
  Comparison comparison{std::move(what), relative_error(norm_of_all(errors), norm_of_all(sizes)),
                        bound};
  if (comparison.passed()) return comparison;

  // The tensors share out the bound, half by size and half evenly. So one of them is past its
  // share, and none is blamed for being nothing but rounding noise.
  const double mean = norm_of_all(sizes) / std::sqrt(sizes.size());
  size_t first = 0;
  while (first + 1 < errors.size() &&
         errors[first] <= bound * std::hypot(sizes[first], mean) / std::numbers::sqrt2)
    ++first;
  comparison.tensor = expected[first].name;
  comparison.tensor_error = relative_error(errors[first], sizes[first]);
  return comparison;
}

}  // namespace stepgraph
