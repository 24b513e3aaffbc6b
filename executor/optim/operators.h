#pragma once

#include <optional>
#include <string_view>
#include <tuple>

#include <ATen/core/Tensor.h>

/// The optimizer's work as dispatcher operators, so that a step records them like any call. The
/// types are those of kernels/device/update_rules.cuh, and `rule` names an UpdateRule.
namespace stepgraph::operators {

/// Adds one to `counts[parameters[i]]`, and returns row i of Coefficients from the row `groups[i]`
/// of Settings. Where the float32 `skip` is not 0, it counts nothing, and those call the update
/// off.
at::Tensor advance(const at::Tensor& counts, const at::Tensor& settings, at::IntArrayRef parameters,
                   at::IntArrayRef groups, std::string_view rule,
                   const std::optional<at::Tensor>& skip);

/// Adds one to each of a stock optimizer's float32 counts, unless `skip` or `gates` call it off.
void count_step(at::TensorList steps, const std::optional<at::Tensor>& skip,
                const at::Tensor& gates);

/// The parameters have one type and as many moments each. A parameter, its gradient and its
/// moments are dense and laid out alike. `gates`, a device::Gates, may call the update off.
void update(at::TensorList parameters, at::TensorList gradients, at::TensorList moments,
            const at::Tensor& coefficients, const std::optional<at::Tensor>& gates,
            std::string_view rule);

/// The norm of all `gradients` together, and the float64 factor that brings it within `limit`.
std::tuple<at::Tensor, at::Tensor> clip_factor(at::TensorList gradients, const at::Tensor& limit);

/// In float64.
at::Tensor sum_squares(at::TensorList tensors);

void scale(at::TensorList tensors, const at::Tensor& factor);

}  // namespace stepgraph::operators
