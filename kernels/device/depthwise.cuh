// Depthwise convolutions with the channels last. A warp takes 32 channels of one tile of pixels. It
// stages their window in shared memory, and each thread keeps a channel's filter and sums in
// registers.
#pragma once

#include "loops.cuh"

namespace stepgraph::device {

inline constexpr int depthwise_warps = 4;
alignas(16) extern __shared__ char depthwise_shared[];

/// The height or the width. A tile of targets takes a `span` of sources. Going `back`, the targets
/// are the convolution's input.
template <int targets_, int sources_, int taps_, int stride, int padding, int tile_, int span_,
          bool back>
struct Axis {
  static constexpr int targets = targets_, sources = sources_, taps = taps_, tile = tile_,
                       span = span_;
  static constexpr int tiles = (targets + tile - 1) / tile;
  static constexpr int lead = back ? (taps - 1 - padding) / stride : padding;

  __device__ static int first_source(int number) {
    return number * (back ? tile / stride : tile * stride) - lead;
  }
  /// Both count from the tile's first. Outside 0 to `taps` they do not meet.
  __device__ static constexpr int tap(int target, int source) {
    if (tiles == 1 && (source < lead || source >= lead + sources)) return -1;
    return back ? target + padding - (source - lead) * stride : source - target * stride;
  }
};

template <typename T, int channels, int height, int width, long long image, int row, int column>
struct Images {
  T* first;

  __device__ T* at(int number, int channel, int y, int x) const {
    return first + (number * image + y * row + x * column + channel);
  }

  /// The warp copies 32 channels of rows × columns pixels, with zeros outside the image. All loads
  /// come before the first store, so that they are in flight together.
  template <int rows, int columns>
  __device__ void stage(T* to, int number, int channel, int top, int left) const {
    constexpr int each = 16 / sizeof(T), across = 32 / each, count = rows * columns * across;
    using Vector = Pack<unsigned, 4>;
    Vector vectors[(count + 31) / 32] = {};
#pragma unroll
    for (int k = 0; k < (count + 31) / 32; ++k) {
      const int i = k * 32 + threadIdx.x % 32, own = channel + i % across * each;
      const int y = top + i / across / columns, x = left + i / across % columns;
      if (i < count && own < channels && unsigned(y) < height && unsigned(x) < width)
        vectors[k] = *reinterpret_cast<const Vector*>(at(number, own, y, x));
    }
#pragma unroll
    for (int k = 0; k < (count + 31) / 32; ++k) {
      const int i = k * 32 + threadIdx.x % 32;
      if (i < count) reinterpret_cast<Vector*>(to)[i] = vectors[k];
    }
  }
};

template <typename T, int channel_stride, int row, int column>
struct Filters {
  T* first;

  __device__ T& operator()(int channel, int y, int x) const {
    return first[channel * channel_stride + y * row + x * column];
  }
};

/// Each warp has `warp_bytes` of shared memory.
template <typename T, int images, int channels, typename Y, typename X, int warp_bytes>
struct Depthwise {
  static constexpr int groups = (channels + 31) / 32;
  static constexpr int tiles = images * Y::tiles * X::tiles;
  static constexpr int taps = Y::taps * X::taps;

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int first_channel() { return blockIdx.x % groups * 32; }
  __device__ static int channel() { return first_channel() + lane(); }
  __device__ static unsigned first_tile() {
    return blockIdx.x / groups * depthwise_warps + threadIdx.x / 32;
  }
  template <typename As = T>
  __device__ static As* shared_of(int warp = threadIdx.x / 32) {
    return reinterpret_cast<As*>(depthwise_shared + warp * warp_bytes);
  }

  struct Tile {
    int image, y, x;

    __device__ explicit Tile(unsigned number)
        : image(number / (Y::tiles * X::tiles)),
          y(number / X::tiles % Y::tiles),
          x(number % X::tiles) {}

    template <typename Sources>
    __device__ void stage(Sources sources) const {
      sources.template stage<Y::span, X::span>(shared_of(), image, first_channel(),
                                               Y::first_source(y), X::first_source(x));
    }
  };

  /// Calls `meet` with a staged source's value, a target and the tap between them, for all such.
  template <typename Meet>
  __device__ static void sweep(Meet meet) {
    const T* const window = shared_of() + lane();
#pragma unroll
    for (int s = 0; s < Y::span; ++s) {
      float row[X::span];
#pragma unroll
      for (int t = 0; t < X::span; ++t) row[t] = window[(s * X::span + t) * 32];
#pragma unroll
      for (int i = 0; i < Y::tile; ++i) {
        if (unsigned(Y::tap(i, s)) >= Y::taps) continue;
#pragma unroll
        for (int t = 0; t < X::span; ++t) {
#pragma unroll
          for (int j = 0; j < X::tile; ++j) {
            if (unsigned(X::tap(j, t)) < X::taps)
              meet(row[t], i * X::tile + j, Y::tap(i, s) * X::taps + X::tap(j, t));
          }
        }
      }
    }
  }

  /// The output or the input's gradient. `bias` may be null.
  template <typename Targets, typename Sources, typename Weight>
  __device__ static void convolve(Targets targets, Sources sources, Weight weight, const T* bias) {
    await_earlier_kernels();
    constexpr int threads = 32 * depthwise_warps, turns = (32 * taps + threads - 1) / threads;
    T loaded[turns];
#pragma unroll
    for (int k = 0; k < turns; ++k) {
      const int i = k * threads + threadIdx.x;
      loaded[k] =
          weight(min(first_channel() + i / taps, channels - 1), i % taps / X::taps, i % X::taps);
    }
    const Tile tile(min(int(first_tile()), tiles - 1));
    tile.stage(sources);
    __shared__ float filters[32][taps | 1];
#pragma unroll
    for (int k = 0; k < turns; ++k) {
      const int i = k * threads + threadIdx.x;
      if (i < 32 * taps) filters[i / taps][i % taps] = loaded[k];
    }
    __syncthreads();
    if (first_tile() >= tiles || channel() >= channels) return;

    const float shift = bias != nullptr ? float(bias[channel()]) : 0.0F;
    float filter[taps];
#pragma unroll
    for (int tap = 0; tap < taps; ++tap) filter[tap] = filters[lane()][tap];
    float sums[Y::tile * X::tile] = {};
    sweep([&](float value, int target, int tap) { sums[target] += value * filter[tap]; });
    const int top = tile.y * Y::tile, left = tile.x * X::tile;
    const Targets corner{targets.at(tile.image, channel(), top, left)};
#pragma unroll
    for (int i = 0; i < Y::tile * X::tile; ++i) {
      if ((Y::targets % Y::tile == 0 || top + i / X::tile < Y::targets) &&
          (X::targets % X::tile == 0 || left + i % X::tile < X::targets))
        *corner.at(0, 0, i / X::tile, i % X::tile) = T(sums[i] + shift);
    }
  }

  /// The weight's gradient, as `parts` × taps × channels partial sums.
  template <int parts, typename Gradients, typename Sources>
  __device__ static void correlate(float* partial, Gradients all, Sources sources) {
    await_earlier_kernels();
    T* const staged = shared_of() + Y::span * X::span * 32;
    float sums[taps] = {};
#pragma unroll 1
    for (unsigned number = first_tile(); number < tiles; number += parts * depthwise_warps) {
      const Tile tile(number);
      tile.stage(sources);
      all.template stage<Y::tile, X::tile>(staged, tile.image, first_channel(), tile.y * Y::tile,
                                           tile.x * X::tile);
      __syncwarp();
      float gradients[Y::tile * X::tile];
#pragma unroll
      for (int i = 0; i < Y::tile * X::tile; ++i) gradients[i] = staged[i * 32 + lane()];
      sweep([&](float value, int target, int tap) { sums[tap] += value * gradients[target]; });
      __syncwarp();
    }
#pragma unroll
    for (int tap = 0; tap < taps; ++tap) shared_of<float>()[tap * 32 + lane()] = sums[tap];
    __syncthreads();
    for (int tap = threadIdx.x / 32; tap < taps && channel() < channels; tap += depthwise_warps) {
      float sum = 0;
      for (int warp = 0; warp < depthwise_warps; ++warp)
        sum += shared_of<float>(warp)[tap * 32 + lane()];
      partial[(blockIdx.x / groups * taps + tap) * channels + channel()] = sum;
    }
  }

  /// Adds those in a fixed order. A block takes one tap.
  template <int parts, typename Weight>
  __device__ static void add_parts(Weight weight, const float* partial) {
    await_earlier_kernels();
    const int tap = blockIdx.x / groups;
    float sum = 0;
#pragma unroll 8
    for (int part = threadIdx.x / 32; part < parts; part += depthwise_warps)
      sum += partial[(part * taps + tap) * channels + min(channel(), channels - 1)];
    __shared__ float sums[depthwise_warps][32];
    sums[threadIdx.x / 32][lane()] = sum;
    __syncthreads();
    if (threadIdx.x >= 32 || channel() >= channels) return;
    for (int warp = 1; warp < depthwise_warps; ++warp) sum += sums[warp][lane()];
    weight(channel(), tap / X::taps, tap % X::taps) = sum;
  }
};

}  // namespace stepgraph::device
