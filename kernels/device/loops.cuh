// What generated loops are made of: vectors, roundings, and reductions within a block.
#pragma once

#include "elements.cuh"
#include "overlap.cuh"

namespace stepgraph::device {

template <bool first, typename First, typename Second>
struct Choice {
  using type = First;
};
template <typename First, typename Second>
struct Choice<false, First, Second> {
  using type = Second;
};

/// Two roundings in one instruction, which is also four times as fast as the single one.
__device__ inline unsigned pair_of(BFloat16, float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
__device__ inline unsigned pair_of(Half, float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

template <typename T>
inline constexpr bool is_half = false;
template <>
inline constexpr bool is_half<BFloat16> = true;
template <>
inline constexpr bool is_half<Half> = true;

/// Converts as ATen does.
template <typename T, typename From>
__device__ auto convert(From value) {
  if constexpr (is_half<T>) {
    return static_cast<float>(T(static_cast<float>(value)));
  } else {
    return static_cast<T>(value);
  }
}
template <>
__device__ inline auto convert<BFloat16>(float value) {
  return __uint_as_float(pair_of(BFloat16(), 0.0F, value));
}
template <>
__device__ inline auto convert<unsigned char>(float value) {
  return static_cast<unsigned char>(static_cast<long long>(value));
}
template <>
__device__ inline auto convert<unsigned char>(double value) {
  return static_cast<unsigned char>(static_cast<long long>(value));
}

/// `width` elements as they lie in memory. Small ones stay packed, so that nothing waits for a load
/// until an element is used.
template <typename T, int width>
struct alignas(sizeof(T) * width < 16 ? sizeof(T) * width : 16) Pack {
  static constexpr bool packed = sizeof(T) < 4 && sizeof(T) * width >= 4;
  static constexpr int each = packed ? 4 / sizeof(T) : 1;
  using Bits = typename Choice<sizeof(T) == 1, unsigned char, unsigned short>::type;
  typename Choice<packed, unsigned, T>::type words[width / each];

  __device__ T operator[](int j) const {
    if constexpr (packed) {
      const Bits bits = words[j / each] >> (j % each * 8 * sizeof(T));
      T value;
      memcpy(&value, &bits, sizeof(T));
      return value;
    } else {
      return words[j];
    }
  }

  /// Of a pack that began as zeros.
  __device__ void set(int j, T value) {
    if constexpr (packed) {
      Bits bits;
      memcpy(&bits, &value, sizeof(T));
      words[j / each] |= static_cast<unsigned>(bits) << (j % each * 8 * sizeof(T));
    } else {
      words[j] = value;
    }
  }
};

template <typename T, int width>
__device__ auto element(const Pack<T, width>& pack, int j) {
  return pack[j];
}
template <int width>
__device__ float element(const Pack<BFloat16, width>& pack, int j) {
  if constexpr (width == 1) {
    return pack[0];
  } else {
    return __uint_as_float(j % 2 == 0 ? pack.words[j / 2] << 16 : pack.words[j / 2] & 0xffff0000U);
  }
}

/// The first `count` elements, each from `address(j)`.
template <typename T, int width, typename Address>
__device__ Pack<T, width> load_each(int count, Address address) {
  Pack<T, width> pack{};
#pragma unroll
  for (int j = 0; j < width; ++j) {
    if (j < count) pack.set(j, *address(j));
  }
  return pack;
}

template <typename T, int width>
__device__ Pack<T, width> load_vector(int count, const T* first) {
  if (count == width) return *reinterpret_cast<const Pack<T, width>*>(first);
  return load_each<T, width>(count, [&](int j) { return first + j; });
}

template <typename T, int width, typename Wide, typename Address>
__device__ void store_each(const Wide (&values)[width], int count, Address address) {
#pragma unroll
  for (int j = 0; j < width; ++j) {
    if (j < count) *address(j) = T(values[j]);
  }
}

template <typename T, int width, typename Wide>
__device__ void store_vector(const Wide (&values)[width], int count, T* first) {
  if (count < width) return store_each<T>(values, count, [&](int j) { return first + j; });
  Pack<T, width> pack{};
#pragma unroll
  for (int j = 0; j < width; ++j) {
    if constexpr (is_half<T> && width > 1) {
      if (j % 2 == 0) pack.words[j / 2] = pair_of(T(), values[j], values[j + 1]);
    } else {
      pack.set(j, T(values[j]));
    }
  }
  *reinterpret_cast<Pack<T, width>*>(first) = pack;
}

/// For memory in which a column's rows lie side by side. Lane 8r + c has four neighbouring rows of
/// `width` columns, and all lanes call this. `address` and `count` take a row and a column from the
/// warp's first on, and `count` gives how many rows exist from there.
template <typename T, int width, typename Wide, typename Count, typename Address>
__device__ void store_transposed(const Wide (&values)[4][width], Count count, Address address) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < width; ++j) {
    Wide down[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) down[k] = __shfl_sync(~0U, values[k][j], lane % 4 * 8 + lane / 4);
    const int row = lane % 4 * 4, column = lane / 4 * width + j;
    store_vector<T>(down, count(row, column), address(row, column));
  }
}

/// Raises a number to the largest of the warp's. None is negative, so their bits have their order,
/// with NaN on top. Most warps find that another has been there before them.
__device__ inline void raise_to(float* largest, float own) {
  unsigned bits = __float_as_uint(own) & 0x7fffffffU;
#pragma unroll
  for (int apart = 1; apart < 32; apart *= 2) bits = max(bits, __shfl_xor_sync(~0U, bits, apart));
  auto* const known = reinterpret_cast<unsigned*>(largest);
  if (threadIdx.x % 32 == 0 && bits > *known) atomicMax(known, bits);
}

template <typename T, int width, typename Address>
__device__ void add_each(const T (&values)[width], int count, Address address) {
#pragma unroll
  for (int j = 0; j < width; ++j) {
    if (j < count) atomicAdd(address(j), values[j]);
  }
}

template <typename T, int width>
__device__ void add_vector(const T (&values)[width], int count, T* first) {
#if __CUDA_ARCH__ >= 900
  if constexpr (sizeof(T) == 4 && width == 4) {
    if (count == width) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(first), "f"(values[0]),
                   "f"(values[1]), "f"(values[2]), "f"(values[3])
                   : "memory");
      return;
    }
  }
#endif
  add_each(values, count, [&](int j) { return first + j; });
}

/// Fails the step, as ATen's kernels do.
__device__ inline bool required(bool index_or_class_label_is_in_range) {
  assert(index_or_class_label_is_in_range);
  return index_or_class_label_is_in_range;
}

template <typename T>
__device__ T product(T a, T b) {
  return a * b;
}
__device__ inline float product(float a, float b) {
  return __fmul_rn(a, b);
}
__device__ inline double product(double a, double b) {
  return __dmul_rn(a, b);
}

/// These pass NaN on.
template <typename T>
__device__ T larger(T a, T b) {
  return a > b || a != a ? a : b;
}
template <typename T>
__device__ T smaller(T a, T b) {
  return a < b || a != a ? a : b;
}
__device__ inline float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float fast_exp(float x) {
  x *= 1.4426950408889634F;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline double fast_exp(double x) {
  return exp(x);
}

/// The same two approximate instructions that tanhf is made of.
__device__ inline float logistic(float x) {
  float y = fast_exp(-x) + 1;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}
__device__ inline double logistic(double x) {
  return 1 / (1 + exp(-x));
}

struct Sum {
  template <typename T>
  __device__ static T of(T a, T b) {
    return a + b;
  }
};
struct Max {
  template <typename T>
  __device__ static T of(T a, T b) {
    return larger(a, b);
  }
};

/// The threads that share a row. A reduction is `post`, `meet` and `collect`, in a fixed order, and
/// several may share the meeting.
template <int lanes, int groups, bool transposed>
struct Group {
  static constexpr bool in_one_warp = (transposed ? lanes * groups : lanes) <= 32;
  static constexpr int places = in_one_warp ? 1 : lanes * groups / 32 * (transposed ? groups : 1);

  template <typename Rule, typename T>
  __device__ static T post(T value, T* shared) {
#pragma unroll
    for (int apart = transposed ? groups : 1; apart < (transposed || lanes > 32 ? 32 : lanes);
         apart *= 2) {
      value = Rule::of(value, __shfl_xor_sync(~0U, value, apart));
    }
    constexpr int each = transposed ? groups : 1;
    if (!in_one_warp && threadIdx.x % 32 < each) {
      shared[threadIdx.x / 32 * each + threadIdx.x % 32] = value;
    }
    return value;
  }

  __device__ static void meet() {
    if constexpr (in_one_warp) {
      __syncwarp();
    } else if constexpr (transposed || groups == 1) {
      __syncthreads();
    } else {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / lanes), "n"(lanes) : "memory");
    }
  }

  template <typename Rule, typename T>
  __device__ static T collect(T posted, const T* shared) {
    if constexpr (in_one_warp) {
      return posted;
    } else {
      constexpr int warps = (transposed ? lanes * groups : lanes) / 32;
      shared += transposed ? threadIdx.x % groups : threadIdx.x / lanes * warps;
      T value = shared[0];
#pragma unroll
      for (int warp = 1; warp < warps; ++warp) {
        value = Rule::of(value, shared[warp * (transposed ? groups : 1)]);
      }
      return value;
    }
  }
};

/// Adds up the groups' sums in a fixed order, and writes the first `count` columns of the result.
template <int lanes, int groups, typename T, int slots, int width>
__device__ void write_column_sums(const T (&sums)[slots][width], T* to, long long count) {
  constexpr int columns = slots * lanes * width;
  const int lane = threadIdx.x % lanes;
  const int group = threadIdx.x / lanes;
  if constexpr (groups == 1) {
#pragma unroll
    for (int i = 0; i < slots * width; ++i) {
      const int column = (i / width * lanes + lane) * width + i % width;
      if (group == 0 && column < count) to[column] = sums[i / width][i % width];
    }
  } else {
    alignas(16) __shared__ T shared[groups][columns];
    __syncthreads();  // an earlier sum of this shape may still be read
#pragma unroll
    for (int k = 0; k < slots; ++k) {
      if (group < groups) store_vector(sums[k], width, &shared[group][(k * lanes + lane) * width]);
    }
    __syncthreads();
    constexpr int fan = 8;
    int left = groups;
#pragma unroll
    for (; left > fan; left = (left + fan - 1) / fan) {
      const int kept = (left + fan - 1) / fan;
      T* const all = shared[0];
      for (int i = threadIdx.x; i < kept * columns; i += blockDim.x) {
        T sum = all[i];
#pragma unroll
        for (int k = 1; k < fan; ++k)
          sum += i / columns + k * kept < left ? all[i + k * kept * columns] : 0;
        all[i] = sum;
      }
      __syncthreads();
    }
    for (int column = threadIdx.x; column < columns && column < count; column += blockDim.x) {
      T sum = 0;
#pragma unroll
      for (int other = 0; other < left; ++other) sum += shared[other][column];
      to[column] = sum;
    }
  }
}

/// Where there are more rows of partial sums than blocks, each clears `spare` more, `apart` from
/// each other.
template <int columns, int threads, typename T>
__device__ void clear_spare_sums(T* own, long long count, long long apart, unsigned spare) {
  for (unsigned i = threadIdx.x % threads; i < spare * columns; i += threads) {
    if (i % columns < count) own[(i / columns + 1) * apart + i % columns] = 0;
  }
}

}  // namespace stepgraph::device
