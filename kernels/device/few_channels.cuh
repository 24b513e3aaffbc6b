// A convolution between a narrow image, of few channels, and a wide one, as matmuls whose patches
// never reach memory. Each lane fetches its own part of a patch, which the L1 cache mostly holds.
// A term is one tap of one narrow channel.
#pragma once

#include "loops.cuh"
#include "tensor_cores.cuh"

namespace stepgraph::device {

/// `Plan` has the sizes and the strides. A block has four warps, and takes `Plan::tile` channels of
/// the wide image: 32 or 64.
template <typename Plan>
class FewChannels {
  using T = typename Plan::T;
  static constexpr int each = 4 / sizeof(T);  // elements of a register
  static constexpr int depth = 8 * each;      // of one multiply_add
  static constexpr int terms = Plan::taps_y * Plan::taps_x * Plan::channels;
  static constexpr int pixels = Plan::images * Plan::wide_y * Plan::wide_x;
  static constexpr int eights = Plan::tile / 8;
  static constexpr int tiles = (Plan::wide_channels + Plan::tile - 1) / Plan::tile;
  static constexpr int pieces = tiles * ((terms + 31) / 32);  // of a weight's gradient
  static constexpr int piece_sums = 32 * Plan::tile;

 public:
  /// The wide image from the narrow one. A warp takes 32 pixels at a time.
  template <int parts>
  __device__ static void convolve(T* wide, const T* narrow, const T* weight) {
    constexpr int sixteens = (terms + 15) / 16, steps = 16 * sixteens / depth;
    const int first_channel = blockIdx.x % tiles * Plan::tile;
    __shared__ Pack<unsigned, 2> filters[steps * eights][32];
    await_earlier_kernels();
    // The columns are shuffled, so that a lane ends with eight neighbouring channels.
#pragma unroll 4
    for (int i = warp(); i < steps * eights; i += 4) {
      const int channel =
          first_channel + i % eights / 4 * 32 + line() / 2 * 8 + i % 4 * 2 + line() % 2;
      for (int half = 0; half < 2; ++half) {
        filters[i][lane()].words[half] = word_of([&](int j) {
          const int step = i / eights;
          const Term term(step * depth / 16 * 16 + among_sixteen((2 * step + half) * each % 4 + j));
          return term.is_real && channel < Plan::wide_channels ? weight[term.in_weight(channel)]
                                                               : T{};
        });
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int first = 32 * (blockIdx.x / tiles * 4 + warp()); first < pixels; first += 128 * parts) {
      const Pixel own[4] = {first + line(), first + line() + 8, first + line() + 16,
                            first + line() + 24};
      float sums[2][eights][4] = {};
#pragma unroll 2
      for (int sixteen = 0; sixteen < sixteens; ++sixteen) {
        const auto term = [&](int i) { return 16 * sixteen + among_sixteen(i); };
        Pack<T, 4> patches[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) patches[i] = own[i].fetch_four(narrow, term);
#pragma unroll
        for (int step = 0; step < 16 / depth; ++step) {
          unsigned left[2][4];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            left[i / 4][i % 4] = word_of([&](int j) {
              return patches[i / 4 * 2 + i % 2][(2 * step + i % 4 / 2) * each + j];
            });
          }
#pragma unroll
          for (int i = 0; i < 2 * eights; ++i) {
            const Pack<unsigned, 2> filter =
                filters[(16 / depth * sixteen + step) * eights + i / 2][lane()];
            multiply_add(T(), sums[i % 2][i / 2], left[i % 2], filter[0], filter[1]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < eights; ++i) {
        const int row = i % 4, channel = first_channel + i / 4 * 32 + lane() % 4 * 8;
        float values[8];
#pragma unroll
        for (int j = 0; j < 8; ++j)
          values[j] = sums[row / 2][i / 4 * 4 + j / 2][row % 2 * 2 + j % 2];
        if (own[row].is_real && channel < Plan::wide_channels)
          store_vector(values, 8, wide + own[row].in_wide + channel);
      }
    }
  }

  /// The weight's gradient, as `parts` partial sums of each piece: 32 terms of a tile's channels.
  template <int parts>
  __device__ static void correlate(float* partial, const T* wide, const T* narrow) {
    const int piece = blockIdx.x % pieces;
    const int channel = piece % tiles * Plan::tile + line() * eights;
    const auto term = [&](int i) { return term_in_piece(piece, i); };
    float sums[2][eights][4] = {};
    await_earlier_kernels();
    // All warps take as many turns, so that the loads of some can go out together.
#pragma unroll(Plan::tile* each == 32 ? 4 : 2)
    for (int turn = 0; turn < (pixels - 1) / (4 * depth * parts) + 1; ++turn) {
      const int first = depth * ((turn * parts + blockIdx.x / pieces) * 4 + warp());
      Pack<T, eights> gradients[2][each] = {};
      unsigned patches[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto pixel = [&](int j) { return Pixel(first + within(half, j)); };
        Pack<T, 4> fetched[each];
#pragma unroll
        for (int j = 0; j < each; ++j) {
          fetched[j] = pixel(j).fetch_four(narrow, term);
          if (pixel(j).is_real && channel < Plan::wide_channels)
            gradients[half][j] = load_vector<T, eights>(eights, wide + pixel(j).in_wide + channel);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          patches[i / 2][2 * half + i % 2] = word_of([&](int j) { return fetched[j][i]; });
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * eights; ++i) {
        multiply_add(T(), sums[i % 2][i / 2], patches[i % 2],
                     word_of([&](int j) { return gradients[0][j][i / 2]; }),
                     word_of([&](int j) { return gradients[1][j][i / 2]; }));
      }
    }
    __shared__ float all[4][piece_sums];
#pragma unroll
    for (int i = 0; i < 8 * eights; ++i)
      all[warp()][32 * i + lane()] = sums[i / 4 / eights][i / 4 % eights][i % 4];
    __syncthreads();
    for (int i = threadIdx.x; i < piece_sums; i += 128)
      partial[blockIdx.x * piece_sums + i] = all[0][i] + all[1][i] + all[2][i] + all[3][i];
  }

  /// Adds those in a fixed order. A block has 16 warps, and takes what one register held.
  template <int parts>
  __device__ static void add_parts(T* weight, const float* partial) {
    await_earlier_kernels();
    float sum = 0;
#pragma unroll 8
    for (int part = warp(); part < parts; part += 16)
      sum += partial[part * pieces * piece_sums + blockIdx.x * 32 + lane()];
    __shared__ float all[16][32];
    all[warp()][lane()] = sum;
    __syncthreads();
    if (warp() > 0) return;
    for (int other = 1; other < 16; ++other) sum += all[other][lane()];
    const int piece = blockIdx.x / (8 * eights), i = blockIdx.x % (8 * eights);
    const Term term(term_in_piece(piece, i / 4 / eights * 2 + i % 4 / 2));
    const int channel =
        piece % tiles * Plan::tile + (lane() % 4 * 2 + i % 2) * eights + i / 4 % eights;
    if (term.is_real && channel < Plan::wide_channels) weight[term.in_weight(channel)] = sum;
  }

 private:
  __device__ static int warp() { return threadIdx.x / 32; }
  __device__ static int lane() { return threadIdx.x % 32; }
  /// The lane's row of the left factor, and column of the right.
  __device__ static int line() { return lane() / 4; }
  /// Where element `j` of the lane's first or second register lies along the depth.
  __device__ static int within(int half, int j) { return (4 * half + lane() % 4) * each + j; }
  /// A lane has four terms of each 16 in `convolve`, and of each piece in `correlate`. Where a
  /// tap's channels are one vector, those are its four. Otherwise neighbouring lanes have
  /// neighbouring terms.
  __device__ static int among_sixteen(int i) {
    return Plan::has_vectors ? lane() % 4 * 4 + i : within(i / each, i % each);
  }
  __device__ static int term_in_piece(int piece, int i) {
    return piece / tiles * 32 + (Plan::has_vectors ? 4 * line() + i : 8 * i + line());
  }

  template <typename Element>
  __device__ static unsigned word_of(Element element) {
    if constexpr (each == 1) {
      return to_tf32(element(0));
    } else {
      return element(0).bits | static_cast<unsigned>(element(1).bits) << 16;
    }
  }

  struct Term {
    bool is_real;
    int channel, y, x;

    __device__ Term(unsigned number)
        : is_real(number < terms),
          channel(number % Plan::channels),
          y(number / (Plan::channels * Plan::taps_x)),
          x(number / Plan::channels % Plan::taps_x) {}

    __device__ int in_weight(int wide_channel) const {
      return Plan::in_weight(wide_channel, channel, y, x);
    }
  };

  struct Pixel {
    bool is_real;
    int image, top, left, in_wide;

    __device__ Pixel(unsigned number)
        : is_real(number < pixels), image(number / (Plan::wide_y * Plan::wide_x)) {
      const int y = number / Plan::wide_x % Plan::wide_y, x = number % Plan::wide_x;
      top = y * Plan::stride_y - Plan::padding_y;
      left = x * Plan::stride_x - Plan::padding_x;
      in_wide = Plan::in_wide(image, 0, y, x);
    }

    /// Zeros outside the image.
    template <typename Value>
    __device__ Value fetch(const T* narrow, const Term& term) const {
      const int y = top + term.y * Plan::dilation_y, x = left + term.x * Plan::dilation_x;
      const bool is_inside =
          is_real && term.is_real && unsigned(y) < Plan::narrow_y && unsigned(x) < Plan::narrow_x;
      const T* from = narrow + Plan::in_narrow(image, term.channel, y, x);
      return is_inside ? *reinterpret_cast<const Value*>(from) : Value{};
    }

    template <typename Number>
    __device__ Pack<T, 4> fetch_four(const T* narrow, Number number) const {
      if constexpr (Plan::has_vectors) return fetch<Pack<T, 4>>(narrow, number(0));
      Pack<T, 4> four{};
#pragma unroll
      for (int i = 0; i < 4; ++i) four.set(i, fetch<T>(narrow, number(i)));
      return four;
    }
  };
};

}  // namespace stepgraph::device
