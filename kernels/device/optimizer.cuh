// The optimizer's kernels: step counts, the update, and clipping by the global norm. A `Rule`
// is generated from an optimizer's formula.
#pragma once

#include "elements.cuh"
#include "gates.cuh"
#include "loops.cuh"
#include "overlap.cuh"
#include "update_rules.cuh"

namespace stepgraph::device {

/// Needs no gradient, so it runs beside backward and keeps `pow` out of the update.
template <typename Rule, int capacity>
__global__ void advance(const __grid_constant__ Table<AdvanceItem, capacity> table,
                        const float* skip) {
  await_earlier_kernels();
  if (threadIdx.x != 0) return;
  const AdvanceItem& item = table.items[blockIdx.x];
  Coefficients<double> coefficients{};
  if (skip == nullptr || *skip == 0) {
    Rule::advance(item.settings->at, static_cast<double>(++*item.count), coefficients.at);
  }
  *item.coefficients = coefficients;
}

template <typename To, typename From>
__device__ Quad<To> converted(const Quad<From>& from) {
  Quad<To> quad;
#pragma unroll
  for (int i = 0; i < 4; ++i) quad.at[i] = static_cast<float>(from.at[i]);
  return quad;
}

template <typename T>
__device__ Quad<T> load_gradients(const UpdateItem& item, long long index) {
  if constexpr (sizeof(T) == sizeof(float)) {
    if (item.narrow_gradients == Narrow::bf16) {
      return converted<T>(load_quad<BFloat16>(item.gradients, index, item.count));
    }
    if (item.narrow_gradients == Narrow::f16) {
      return converted<T>(load_quad<Half>(item.gradients, index, item.count));
    }
  }
  return load_quad<T>(item.gradients, index, item.count);
}

template <typename T>
__device__ void store_weights(const UpdateItem& item, long long index, const Quad<T>& weights) {
  store_quad(item.weights, index, item.count, weights);
  if constexpr (sizeof(T) == sizeof(float)) {
    if (item.narrow_copy == Narrow::bf16) {
      store_quad(item.copy, index, item.count, converted<BFloat16>(weights));
    } else if (item.narrow_copy == Narrow::f16) {
      store_quad(item.copy, index, item.count, converted<Half>(weights));
    }
  }
}

template <typename T, typename Rule, typename Real>
__device__ void update_quad(const Coefficients<Real>& coefficients, Real scale,
                            const Quad<T>& gradients, Quad<T>& weights,
                            Quad<T> (&stored)[most_moments]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Real weight = weights.at[i];
    Real moment[most_moments];
    for (int m = 0; m != Rule::kept; ++m) moment[m] = stored[m].at[i];
    const T clipped = scale * gradients.at[i];  // rounded as a clipped gradient is
    Rule::template update<Real>(coefficients.at, clipped, &weight, moment);
    weights.at[i] = weight;
    for (int m = 0; m != Rule::kept; ++m) stored[m].at[i] = moment[m];
  }
}

template <typename T, typename Rule, int capacity>
__global__ void __launch_bounds__(block_threads)
    update(const __grid_constant__ Table<UpdateItem, capacity> table, const double* factor,
           const Gates* gates) {
  using Real = typename Arithmetic<T>::type;
  const int which = table.find(blockIdx.x);
  const UpdateItem& item = table.items[which];
  await_earlier_kernels();
  if (gates != nullptr && gates->refused != 0) return;
  const Coefficients<Real> coefficients = item.coefficients->template as<Real>();
  if (coefficients.at[coefficients.sign] == 0) return;
  const Real scale = factor != nullptr ? static_cast<Real>(*factor) : 1;

  for_each_quad(table, which, item.count, [&](long long index) {
    Quad<T> weights = load_quad<T>(item.weights, index, item.count);
    Quad<T> stored[most_moments];
#pragma unroll
    for (int m = 0; m != Rule::kept; ++m)
      stored[m] = load_quad<T>(item.moments[m], index, item.count);
    update_quad<T, Rule>(coefficients, scale, load_gradients<T>(item, index), weights, stored);
    store_weights(item, index, weights);
#pragma unroll
    for (int m = 0; m != Rule::kept; ++m) store_quad(item.moments[m], index, item.count, stored[m]);
  });
}

/// Its loads and stores leave the cache to the step's other work.
template <typename Rule>
__device__ void update_streamed(const RowsItem& item, long long index,
                                const Coefficients<float>& coefficients, bool has_gradient) {
  const auto load = [&](const float* base) {
    if (!is_whole_quad(base + index, 4)) return load_quad<float>(base, index, item.count);
    const float4 quad = __ldcs(reinterpret_cast<const float4*>(base + index));
    return Quad<float>{quad.x, quad.y, quad.z, quad.w};
  };
  const auto store = [&](float* base, const Quad<float>& quad) {
    if (!is_whole_quad(base + index, 4)) return store_quad(base, index, item.count, quad);
    __stcs(reinterpret_cast<float4*>(base + index),
           {quad.at[0], quad.at[1], quad.at[2], quad.at[3]});
  };
  Quad<float> weights = load(item.weights), stored[most_moments];
#pragma unroll
  for (int m = 0; m != Rule::kept; ++m) stored[m] = load(item.moments[m]);
  update_quad<float, Rule>(coefficients, 1.0F, has_gradient ? load(item.gradients) : Quad<float>{},
                           weights, stored);
  store(item.weights, weights);
#pragma unroll
  for (int m = 0; m != Rule::kept; ++m) store(item.moments[m], stored[m]);
}

/// A block first lists those of its rows that it has work for, so that all its threads are busy.
template <typename Rule, RowWork work, int capacity>
__global__ void __launch_bounds__(block_threads)
    update_rows(const __grid_constant__ Table<RowsItem, capacity> table) {
  __shared__ int listed, list[block_threads];
  const int which = table.find(blockIdx.x);
  const RowsItem& item = table.items[which];
  const long long first =
      (static_cast<long long>(blockIdx.x) - table.begin(which)) * item.block_rows;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  await_earlier_kernels();
  if (threadIdx.x < item.block_rows && (first + threadIdx.x) * item.columns < item.count &&
      (item.marks[first + threadIdx.x] == 0) == (work == RowWork::update_unmarked)) {
    list[atomicAdd(&listed, 1)] = threadIdx.x;
  }
  Coefficients<float> coefficients{};
  if (work != RowWork::zero_marked) coefficients = item.coefficients->template as<float>();
  __syncthreads();
  const unsigned quads = item.columns / 4;
  for (unsigned i = threadIdx.x; i < listed * quads; i += block_threads) {
    const long long index = (first + list[i / quads]) * item.columns + i % quads * 4;
    if constexpr (work == RowWork::zero_marked) {
      store_quad(item.gradients, index, item.count, Quad<float>{});
    } else {
      update_streamed<Rule>(item, index, coefficients, work == RowWork::update_marked);
    }
  }
}

/// The block's total, in thread 0. The order is fixed, so all ranks get the same bits.
__device__ inline double block_sum(double value) {
  __shared__ double warps[block_threads / 32];
  for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_down_sync(~0U, value, lanes);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < block_threads / 32; ++warp) value += warps[warp];
  }
  return value;
}

template <typename T, int capacity>
__global__ void __launch_bounds__(block_threads)
    sum_squares(const __grid_constant__ Table<TensorItem, capacity> table) {
  using Real = typename Arithmetic<T>::type;
  const int which = table.find(blockIdx.x);
  const TensorItem& item = table.items[which];
  const long long first = (static_cast<int>(blockIdx.x) - table.begin(which)) * squares_each_block;
  await_earlier_kernels();
  constexpr int quads = squares_each_block / (4 * block_threads);
  Quad<T> loaded[quads];
  const T* own = static_cast<const T*>(item.elements) + first + 4 * threadIdx.x;
  if (first + squares_each_block <= item.count && is_whole_quad(own, 4)) {
#pragma unroll
    for (int i = 0; i < quads; ++i)
      loaded[i] = reinterpret_cast<const Quad<T>*>(own)[i * block_threads];
  } else {
#pragma unroll
    for (int i = 0; i < quads; ++i) {
      loaded[i] =
          load_quad<T>(item.elements, first + 4 * (i * block_threads + threadIdx.x), item.count);
    }
  }
  Real sum = 0;
#pragma unroll
  for (const Quad<T>& quad : loaded) {
    for (const Real value : quad.at) sum += value * value;
  }
  const double total = block_sum(sum);
  if (threadIdx.x == 0) item.sums[blockIdx.x - table.begin(which)] = total;
}

__global__ void __launch_bounds__(block_threads)
    finish_norm(const double* sums, long long count, const double* limit, float* norm,
                double* factor) {
  await_earlier_kernels();
  double sum = 0;
#pragma unroll 8
  for (long long i = threadIdx.x; i < count; i += block_threads) sum += sums[i];
  const double total = block_sum(sum);
  if (threadIdx.x != 0) return;
  *norm = static_cast<float>(sqrt(total));
  *factor = clip_factor_for(sqrt(total), *limit);
}

template <typename T, int capacity>
__global__ void __launch_bounds__(block_threads)
    scale(const __grid_constant__ Table<TensorItem, capacity> table, const double* factor) {
  const int which = table.find(blockIdx.x);
  const TensorItem& item = table.items[which];
  await_earlier_kernels();
  const auto by = static_cast<typename Arithmetic<T>::type>(*factor);
  for_each_quad(table, which, item.count, [&](long long index) {
    Quad<T> quad = load_quad<T>(item.elements, index, item.count);
    for (T& value : quad.at) value = by * value;
    store_quad(item.elements, index, item.count, quad);
  });
}

}  // namespace stepgraph::device
