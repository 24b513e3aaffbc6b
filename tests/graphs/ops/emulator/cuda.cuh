// What generated loops use of CUDA and PTX, for the host's compiler. It includes no system header,
// since those would take longer to compile than a kernel does.
#pragma once

#include "threads.h"

extern "C" {
stepgraph::test::emulated::Machine machine;
}

struct Dimensions {
  const unsigned& x;
};
static const Dimensions threadIdx{machine.thread};
static const Dimensions blockIdx{machine.block};
static const Dimensions blockDim{machine.threads};

#define __CUDACC_RTC__
#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static
#define memcpy __builtin_memcpy
#define assert(holds) ((holds) ? nullptr : machine.failed_assertion = #holds)

#define MATH(name, on_double)           \
  inline float name(float x) {          \
    return __builtin_##on_double##f(x); \
  }                                     \
  inline double name(double x) {        \
    return __builtin_##on_double(x);    \
  }
MATH(abs, fabs)
MATH(exp, exp)
MATH(expm1, expm1)
MATH(log, log)
MATH(log1p, log1p)
MATH(sqrt, sqrt)
MATH(tanh, tanh)
MATH(erf, erf)
MATH(sin, sin)
MATH(cos, cos)
MATH(floor, floor)

inline long long abs(long long x) {
  return x < 0 ? -x : x;
}
inline int min(int a, int b) {
  return a < b ? a : b;
}
inline unsigned max(unsigned a, unsigned b) {
  return a > b ? a : b;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  const unsigned long long both = static_cast<unsigned long long>(high) << 32 | low;
  unsigned bits = 0;
  for (int i = 0; i < 4; ++i) bits |= (both >> (choice >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return bits;
}
inline float fmaxf(float a, float b) {
  return __builtin_fmaxf(a, b);
}
inline float pow(float x, float y) {
  return __builtin_powf(x, y);
}
inline double pow(double x, double y) {
  return __builtin_pow(x, y);
}
inline float rsqrt(float x) {
  return 1 / sqrt(x);
}
inline double rsqrt(double x) {
  return 1 / sqrt(x);
}
inline float __fmul_rn(float a, float b) {
  return a * b;
}
inline double __dmul_rn(double a, double b) {
  return a * b;
}
inline float __uint_as_float(unsigned bits) {
  return __builtin_bit_cast(float, bits);
}
inline unsigned __float_as_uint(float value) {
  return __builtin_bit_cast(unsigned, value);
}
inline double __longlong_as_double(long long bits) {
  return __builtin_bit_cast(double, bits);
}

template <typename T>
void atomicAdd(T* sum, T value) {
  *sum += value;
}

inline void atomicMax(unsigned* largest, unsigned value) {
  *largest = max(*largest, value);
}

inline void __syncthreads() {
  machine.meet(0, machine.threads);
}
inline void __syncwarp() {
  machine.meet(stepgraph::test::emulated::first_warp_barrier + machine.thread / 32, 32);
}

template <typename T>
T __shfl_xor_sync(unsigned /*all lanes*/, T value, int apart) {
  static T posted[1024];
  posted[machine.thread] = value;
  __syncwarp();
  value = posted[machine.thread ^ apart];
  __syncwarp();
  return value;
}

template <typename T>
T __shfl_sync(unsigned all_lanes, T value, int lane) {
  return __shfl_xor_sync(all_lanes, value, machine.thread % 32 ^ lane);
}

/// Each takes the operands of the `asm` statement that it stands for.
namespace ptx {

inline unsigned short to_bf16(float value) {
  const auto bits = __builtin_bit_cast(unsigned, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline unsigned short to_f16(float value) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
}

/// The code of the nearest finite value, and the even one of two.
inline unsigned to_fp8(float value, int fraction_bits, int bias, unsigned largest) {
  if (value != value) return 0x7f;
  const auto decoded = [&](unsigned code) {
    const int exponent = code >> fraction_bits;
    const int fraction = code % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return __builtin_ldexp(fraction, (exponent > 0 ? exponent : 1) - bias - fraction_bits);
  };
  unsigned code = 0;
  for (; code < largest; ++code) {
    const double middle = (decoded(code) + decoded(code + 1)) / 2;
    if (abs(value) < middle || (abs(value) == middle && code % 2 == 0)) break;
  }
  return code | __builtin_bit_cast(unsigned, value) >> 31 << 7;
}

inline void cvt_rn_satfinite_e4m3x2_f32(unsigned short& bits, float high, float low) {
  bits = to_fp8(high, 3, 7, 0x7e) << 8 | to_fp8(low, 3, 7, 0x7e);
}
inline void cvt_rn_satfinite_e5m2x2_f32(unsigned short& bits, float high, float low) {
  bits = to_fp8(high, 2, 15, 0x7b) << 8 | to_fp8(low, 2, 15, 0x7b);
}
inline void cvt_rn_bf16_f32(unsigned short& bits, float value) {
  bits = to_bf16(value);
}
inline void cvt_rn_f16_f32(unsigned short& bits, float value) {
  bits = to_f16(value);
}
inline void cvt_f32_f16(float& value, unsigned short bits) {
  value = __builtin_bit_cast(_Float16, bits);
}
inline void cvt_rn_bf16x2_f32(unsigned& bits, float high, float low) {
  bits = to_bf16(high) << 16 | to_bf16(low);
}
inline void cvt_rn_f16x2_f32(unsigned& bits, float high, float low) {
  bits = to_f16(high) << 16 | to_f16(low);
}
inline void max_NaN_f32(float& a, float b) {
  a = a > b || a != a ? a : b;
}
inline void ex2_approx_ftz_f32(float& x) {
  x = __builtin_exp2f(x);
}
inline void rcp_approx_ftz_f32(float& x) {
  x = 1 / x;
}
inline void red_global_add_v4_f32(float* first, float a, float b, float c, float d) {
  using Four [[gnu::vector_size(16)]] = float;
  *reinterpret_cast<Four*>(first) += Four{a, b, c, d};
}
inline void bar_sync(unsigned barrier, unsigned count) {
  machine.meet(barrier, count);
}
// A cluster is one block here, and calls none of these.
void barrier_cluster_arrive();
void barrier_cluster_wait();
void mapa_u64(const void* mapped, const void* own, int block);

inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}

}  // namespace ptx
