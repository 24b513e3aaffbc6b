#include "stepgraph/executor/optim/operators.h"

#include <cmath>
#include <map>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>
#include <torch/library.h>

#include "stepgraph/kernels/optimizer.h"
#include "stepgraph/support/error.h"

namespace stepgraph::operators {
namespace {

using device::Coefficients;

constexpr int64_t coefficient_count = sizeof(Coefficients<double>) / sizeof(double);

Element element_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return Element::f32;
    case at::kDouble:
      return Element::f64;
    case at::kBFloat16:
      return Element::bf16;
    case at::kHalf:
      return Element::f16;
    default:
      throw InputError(fmt::format(
          "stepgraph's optimizers take float32, float64, bfloat16 and float16, and this is {}.",
          c10::toString(tensor.scalar_type())));
  }
}

cudaStream_t stream_of(const at::Tensor& tensor) {
  return c10::cuda::getCurrentCUDAStream(tensor.device().index());
}

device::Narrow narrowness(const at::Tensor& tensor, const at::Tensor& parameter) {
  if (!tensor.defined() || tensor.dtype() == parameter.dtype()) return device::Narrow::no;
  return tensor.scalar_type() == at::kHalf ? device::Narrow::f16 : device::Narrow::bf16;
}

at::Tensor run_advance(const at::Tensor& counts, const at::Tensor& settings,
                       at::IntArrayRef parameters, at::IntArrayRef groups, int64_t moments,
                       const std::optional<at::Tensor>& skip) {
  const c10::DeviceGuard guard(counts.device());
  at::Tensor result = at::empty({std::ssize(parameters), coefficient_count}, settings.options());
  std::vector<device::AdvanceItem> items;
  items.reserve(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    items.push_back({static_cast<long long*>(counts.data_ptr()) + parameters[i],
                     static_cast<const device::Settings*>(settings.data_ptr()) + groups[i],
                     static_cast<Coefficients<double>*>(result.data_ptr()) + i});
  }
  const float* skips = skip && skip->defined() ? skip->const_data_ptr<float>() : nullptr;
  if (counts.is_cuda()) {
    launch_advance(items, static_cast<int>(moments), skips, stream_of(counts));
    return result;
  }
  for (const device::AdvanceItem& item : items)
    advance_item(item, static_cast<int>(moments), skips);
  return result;
}

template <typename T, int moments>
void update_on_cpu(const device::UpdateItem& item, double factor) {
  using Real = at::opmath_type<T>;
  const Coefficients<Real> coefficients = item.coefficients->as<Real>();
  if (coefficients.sign == 0) return;
  at::parallel_for(0, item.count, at::internal::GRAIN_SIZE, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      T& stored = static_cast<T*>(item.weights)[i];
      Real weight = stored;
      std::array<Real, 3> moment{};
      for (int m = 0; m < moments; ++m) moment[m] = static_cast<T*>(item.moments[m])[i];
      const T clipped = static_cast<Real>(factor) * static_cast<const T*>(item.gradients)[i];
      device::update_element<moments, Real>(coefficients, clipped, weight, moment.data());
      stored = weight;
      for (int m = 0; m < moments; ++m) static_cast<T*>(item.moments[m])[i] = moment[m];
    }
  });
}

// Passes set `rows`, each parameter's row of coefficients, and `copies`, which get the new weights.
// They may also give a float32 parameter a gradient of 16 bits.
void run_update(at::TensorList parameters, at::TensorList gradients, at::TensorList moments,
                const at::Tensor& coefficients, const std::optional<at::Tensor>& factor,
                const std::optional<at::Tensor>& gates, at::IntArrayRef rows,
                at::TensorList copies) {
  const c10::DeviceGuard guard(coefficients.device());
  const size_t each = moments.size() / parameters.size();
  const Element element = element_of(parameters[0]);
  const double* by = factor && factor->defined() ? factor->const_data_ptr<double>() : nullptr;
  const auto* table = static_cast<const Coefficients<double>*>(coefficients.data_ptr());
  std::vector<device::UpdateItem> items;
  std::vector<at::Tensor> taken(gradients.begin(), gradients.end());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!coefficients.is_cuda()) taken[i] = taken[i].to(parameters[i].dtype());
    const at::Tensor copy = copies.empty() ? at::Tensor() : copies[i];
    device::UpdateItem& item = items.emplace_back(
        device::UpdateItem{.weights = parameters[i].data_ptr(),
                           .gradients = taken[i].const_data_ptr(),
                           .count = parameters[i].numel(),
                           .coefficients = table + (rows.empty() ? i : rows[i]),
                           .copy = copy.defined() ? copy.data_ptr() : nullptr,
                           .narrow_gradients = narrowness(taken[i], parameters[i]),
                           .narrow_copy = narrowness(copy, parameters[i])});
    for (size_t m = 0; m < each; ++m) item.moments[m] = moments[i * each + m].data_ptr();
  }
  if (coefficients.is_cuda()) {
    // On the CPU a collective that fails throws, so no update follows it.
    const void* guard_counts = gates && gates->defined() ? gates->const_data_ptr() : nullptr;
    launch_update(items, element, static_cast<int>(each), by,
                  static_cast<const device::Gates*>(guard_counts), stream_of(coefficients));
    return;
  }
  AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kBFloat16, at::kHalf, parameters[0].scalar_type(), "update", [&] {
        constexpr std::array rules{update_on_cpu<scalar_t, 0>, update_on_cpu<scalar_t, 1>,
                                   update_on_cpu<scalar_t, 2>, update_on_cpu<scalar_t, 3>};
        for (const device::UpdateItem& item : items) rules.at(each)(item, by != nullptr ? *by : 1);
      });
  for (size_t i = 0; i < copies.size(); ++i) {
    if (copies[i].defined()) copies[i].copy_(parameters[i]);
  }
}

// Sums of squares, in float64, that add up to that of all `tensors`.
at::Tensor partial_squares(at::TensorList tensors, c10::Device device) {
  const auto options = at::dtype(at::kDouble).device(device);
  if (!device.is_cuda()) {
    double sum = 0;
    for (const at::Tensor& tensor : tensors) {
      sum += std::pow(at::linalg_vector_norm(tensor, 2, {}, false, at::kDouble).item<double>(), 2);
    }
    return at::full({1}, sum, options);
  }
  int64_t count = 0;
  for (const at::Tensor& tensor : tensors) count += partial_sums(tensor.numel());
  at::Tensor sums = at::empty({count}, options);
  double* next = sums.data_ptr<double>();
  std::vector<at::Tensor> dense;
  std::map<Element, std::vector<device::TensorItem>> items;
  for (const at::Tensor& tensor : tensors) {
    dense.push_back(tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous());
    items[element_of(tensor)].push_back({dense.back().data_ptr(), tensor.numel(), next});
    next += partial_sums(tensor.numel());
  }
  for (const auto& [element, some] : items) launch_sum_squares(some, element, stream_of(sums));
  return sums;
}

at::Tensor run_sum_squares(at::TensorList tensors) {
  const c10::DeviceGuard guard(tensors.at(0).device());
  return partial_squares(tensors, tensors[0].device()).sum();
}

std::tuple<at::Tensor, at::Tensor> run_clip_factor(at::TensorList gradients,
                                                   const at::Tensor& limit) {
  const c10::DeviceGuard guard(limit.device());
  at::Tensor norm = at::empty({}, limit.options().dtype(at::kFloat));
  at::Tensor factor = at::empty({}, limit.options());
  const at::Tensor sums = partial_squares(gradients, limit.device());
  if (!limit.is_cuda()) {
    const double root = std::sqrt(sums.item<double>());
    return {norm.fill_(root), factor.fill_(device::clip_factor_for(root, limit.item<double>()))};
  }
  launch_finish_norm(sums.data_ptr<double>(), sums.numel(), limit.data_ptr<double>(),
                     norm.data_ptr<float>(), factor.data_ptr<double>(), stream_of(limit));
  return {norm, factor};
}

void run_scale(at::TensorList tensors, const at::Tensor& factor) {
  const c10::DeviceGuard guard(factor.device());
  std::map<Element, std::vector<device::TensorItem>> items;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cuda() && tensor.is_non_overlapping_and_dense()) {
      items[element_of(tensor)].push_back({tensor.data_ptr(), tensor.numel()});
    } else {
      tensor.mul_(factor);
    }
  }
  for (const auto& [element, some] : items) {
    launch_scale(some, element, factor.data_ptr<double>(), stream_of(factor));
  }
}

template <typename Signature>
c10::TypedOperatorHandle<Signature> find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  const auto define = [&](const char* schema, auto kernel) {
    library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kernel));
  };
  define(
      "advance_(Tensor(a!) counts, Tensor settings, int[] parameters, int[] groups, int moments, "
      "Tensor? skip) -> Tensor",
      &run_advance);
  define(
      "update_(Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] moments, "
      "Tensor coefficients, Tensor? factor, Tensor? gates, int[] rows, Tensor(c!)[] copies) -> ()",
      &run_update);
  define("clip_factor(Tensor[] gradients, Tensor limit) -> (Tensor, Tensor)", &run_clip_factor);
  define("sum_squares(Tensor[] tensors) -> Tensor", &run_sum_squares);
  define("scale_(Tensor(a!)[] tensors, Tensor factor) -> ()", &run_scale);
}

at::Tensor advance(const at::Tensor& counts, const at::Tensor& settings, at::IntArrayRef parameters,
                   at::IntArrayRef groups, int64_t moments, const std::optional<at::Tensor>& skip) {
  static const auto op = find<decltype(advance)>("stepgraph::advance_");
  return op.call(counts, settings, parameters, groups, moments, skip);
}

void update(at::TensorList parameters, at::TensorList gradients, at::TensorList moments,
            const at::Tensor& coefficients, const std::optional<at::Tensor>& factor,
            const std::optional<at::Tensor>& gates) {
  static const auto op = find<decltype(run_update)>("stepgraph::update_");
  op.call(parameters, gradients, moments, coefficients, factor, gates, {}, {});
}

std::tuple<at::Tensor, at::Tensor> clip_factor(at::TensorList gradients, const at::Tensor& limit) {
  static const auto op = find<decltype(clip_factor)>("stepgraph::clip_factor");
  return op.call(gradients, limit);
}

void scale(at::TensorList tensors, const at::Tensor& factor) {
  static const auto op = find<decltype(scale)>("stepgraph::scale_");
  op.call(tensors, factor);
}

}  // namespace stepgraph::operators
