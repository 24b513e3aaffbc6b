// As OneWarp, for the four warps of one of Hopper's warpgroups.
#pragma once

#include "attention_teams.cuh"
#include "hopper.cuh"

namespace stepgraph::device {

#define STEPGRAPH_SUMS(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define STEPGRAPH_SUMS_2 STEPGRAPH_SUMS(0), STEPGRAPH_SUMS(1)
#define STEPGRAPH_SUMS_4 STEPGRAPH_SUMS_2, STEPGRAPH_SUMS(2), STEPGRAPH_SUMS(3)
#define STEPGRAPH_SUMS_6 STEPGRAPH_SUMS_4, STEPGRAPH_SUMS(4), STEPGRAPH_SUMS(5)
#define STEPGRAPH_SUMS_8 STEPGRAPH_SUMS_6, STEPGRAPH_SUMS(6), STEPGRAPH_SUMS(7)
#define STEPGRAPH_NAMES_2 "%0, %1, %2, %3, %4, %5, %6, %7"
#define STEPGRAPH_NAMES_4 STEPGRAPH_NAMES_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define STEPGRAPH_NAMES_6 STEPGRAPH_NAMES_4 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define STEPGRAPH_NAMES_8 STEPGRAPH_NAMES_6 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define STEPGRAPH_WGMMA(Type, type, count, columns, rest)                              \
  template <int adds, int turned>                                                      \
  __device__ void start_product(Type, float (&d)[count][4], const unsigned (&a)[4],    \
                                unsigned long long right) {                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
                 " {" STEPGRAPH_NAMES_##count "}, " rest                               \
                 : STEPGRAPH_SUMS_##count                                              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(right), "n"(adds),  \
                   "n"(turned));                                                       \
  }
#define STEPGRAPH_WGMMA_FROM_SHARED(Type, type)                                  \
  template <int adds, int turned>                                                \
  __device__ void start_product(Type, float (&d)[8][4], unsigned long long left, \
                                unsigned long long right) {                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type     \
                 " {" STEPGRAPH_NAMES_8 "}, %32, %33, %34, 1, 1, 0, %35;"        \
                 : STEPGRAPH_SUMS_8                                              \
                 : "l"(left), "l"(right), "n"(adds), "n"(turned));               \
  }
#define STEPGRAPH_WGMMAS(Type, type)                                               \
  STEPGRAPH_WGMMA_FROM_SHARED(Type, type)                                          \
  STEPGRAPH_WGMMA(Type, type, 2, 16, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14;")   \
  STEPGRAPH_WGMMA(Type, type, 4, 32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22;") \
  STEPGRAPH_WGMMA(Type, type, 6, 48, "{%24, %25, %26, %27}, %28, %29, 1, 1, %30;") \
  STEPGRAPH_WGMMA(Type, type, 8, 64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;")
STEPGRAPH_WGMMAS(BFloat16, "bf16")
STEPGRAPH_WGMMAS(Half, "f16")

template <typename T, int width>
struct Warpgroup {
  static constexpr int warps = 4;
  static constexpr int step = 64;

  __device__ static void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
  __device__ static void begin(auto&... operands) {
    (pin(operands), ...);
    begin_products();
  }
  __device__ static void end(auto&... sums) {
    await_products();
    (pin(sums), ...);
  }

  template <int count>
  __device__ static void multiply_across(float (&scores)[count][4],
                                         const unsigned (&own)[width / 16][4], const T* others) {
    const unsigned long long right = describe(others, 128, 16 * width);
    start_product<0, 0>(T(), scores, own[0], right);
#pragma unroll
    for (int part = 1; part < width / 16; ++part)
      start_product<1, 0>(T(), scores, own[part], right + part * 256 / 16);
  }

  template <int count>
  __device__ static void add_weighted(float (&sums)[width / 8][4],
                                      const unsigned (&weights)[count][4], const T* rows) {
    const unsigned long long right = describe(rows, 16 * width, 128);
#pragma unroll
    for (int i = 0; i < count; ++i)
      start_product<1, 1>(T(), sums, weights[i], right + i * 32 * width / 16);
  }

 private:
  // The bytes from one 8 × 8 matrix to the next: along the depth, and along the result's columns.
  __device__ static unsigned long long describe(const T* first, unsigned deeper, unsigned wider) {
    return static_cast<unsigned long long>(wider >> 4) << 32 | (deeper >> 4) << 16 |
           (shared_address(first) & 0x3ffff) >> 4;
  }
};

}  // namespace stepgraph::device
