#include <algorithm>

#include <fmt/format.h>

#include "stepgraph/graphs/loops/convolution.h"
#include "stepgraph/graphs/loops/source.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/program/views.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::loops {
namespace {

using own_calls::Convolution;

constexpr int64_t channels_for_vectors = 8;
constexpr int64_t most_filter_bytes = 48 << 10;  // of a block, in static shared memory
constexpr int64_t most_blocks = 528;             // four for each multiprocessor of a large GPU

// The call as a convolution from the narrow image to the wide one. Where the output is the narrow
// one, that goes backwards, with the taps in reverse.
class Sides {
 public:
  explicit Sides(const ConvolutionCall& call)
      : call_(call),
        back_(call.tensors[Convolution::input].sizes[1] >= channels_for_vectors),
        narrow_(back_ ? Convolution::output : Convolution::input),
        wide_(back_ ? Convolution::input : Convolution::output),
        weight_(permuted(call.tensors[Convolution::weight], {back_ ? 1 : 0, back_ ? 0 : 1, 2, 3})) {
  }

  bool suit() const {
    const auto is_small = [](const View& view) { return view.extent() < (int64_t{1} << 30); };
    const int64_t filter_bytes = ceil_div(terms(), 16) * 16 * size_of(weight_.dtype) * tile();
    return call_.groups == 1 && !call_.has_bias && call_.wanted != narrow_ &&
           weight_.sizes[1] < channels_for_vectors && weight_.sizes[0] % 8 == 0 &&
           has_vectors_of_channels(call_.tensors[wide_]) &&
           std::ranges::all_of(call_.tensors, is_small) && filter_bytes <= most_filter_bytes &&
           (!back_ || call_.stride == std::array<int64_t, 2>{1, 1});
  }

  ConvolutionKernels kernels() const {
    const int64_t tiles = ceil_div(weight_.sizes[0], tile());
    const int64_t pixels = call_.tensors[wide_].numel() / weight_.sizes[0];
    const auto parts_beside = [&](int64_t others) {
      const int64_t bands = ceil_div(pixels, 128);
      return ceil_div(bands, ceil_div(bands * others, most_blocks));
    };
    if (call_.wanted != Convolution::weight) {
      const int64_t parts = parts_beside(tiles);
      return {{kernel("convolve", parts, "wide, narrow, weight", parts * tiles, 128)}};
    }
    const int64_t pieces = tiles * ceil_div(terms(), 32);
    const int64_t parts = parts_beside(pieces);
    return {{kernel("correlate", parts, "partial, wide, narrow", parts * pieces, 128),
             kernel("add_parts", parts, "weight, partial", pieces * tile(), 512)},
            parts * pieces * 32 * tile()};
  }

 private:
  int64_t terms() const { return weight_.numel() / weight_.sizes[0]; }
  int64_t tile() const { return weight_.sizes[0] <= 32 ? 32 : 64; }

  // Whether the narrow image has four channels, as one aligned vector.
  bool has_vectors() const {
    const View& narrow = call_.tensors[narrow_];
    return narrow.sizes[1] == 4 && narrow.strides[1] == 1 &&
           (narrow.offset | narrow.strides[0] | narrow.strides[2] | narrow.strides[3]) % 4 == 0;
  }

  static std::string place_function(std::string_view name, const View& view, bool reverses) {
    const auto tap = [&](std::string_view axis, int64_t size) {
      return reverses ? fmt::format("({} - {})", size - 1, axis) : std::string(axis);
    };
    return fmt::format(
        "static __device__ int {}(int n, int c, int y, int x) {{\n"
        "return n * {} + c * {} + {} * {} + {} * {};\n}}\n",
        name, view.strides[0], view.strides[1], tap("y", view.sizes[2]), view.strides[2],
        tap("x", view.sizes[3]), view.strides[3]);
  }

  std::string plan() const {
    const View& narrow = call_.tensors[narrow_];
    const View& wide = call_.tensors[wide_];
    std::string text = fmt::format(
        "struct Plan {{\nusing T = {};\n"
        "static constexpr int images = {}, channels = {}, wide_channels = {}, tile = {};\n"
        "static constexpr bool has_vectors = {};\n",
        cuda_type(wide.dtype), wide.sizes[0], narrow.sizes[1], wide.sizes[1], tile(),
        has_vectors());
    for (const size_t axis : {0, 1}) {
      const int64_t taps = weight_.sizes[2 + axis];
      const int64_t padding = call_.padding[axis];
      text += fmt::format(
          "static constexpr int narrow_{0} = {1}, wide_{0} = {2}, taps_{0} = {3}, "
          "stride_{0} = {4}, padding_{0} = {5}, dilation_{0} = {6};\n",
          axis == 0 ? 'y' : 'x', narrow.sizes[2 + axis], wide.sizes[2 + axis], taps,
          call_.stride[axis], back_ ? (taps - 1) * call_.dilation[axis] - padding : padding,
          call_.dilation[axis]);
    }
    return text + place_function("in_narrow", narrow, false) +
           place_function("in_wide", wide, false) + place_function("in_weight", weight_, back_) +
           "};\n";
  }

  LoopKernel kernel(std::string_view function, int64_t parts, std::string_view arguments,
                    int64_t blocks, int threads) const {
    std::string name = fmt::format("few_channels_{}_{}x{}", function, weight_.sizes[0], terms());
    std::string text = fmt::format(
        "#include \"few_channels.cuh\"\nusing namespace stepgraph::device;\n{}"
        "struct Operands {{ void* at[4]; }};\n"
        "__global__ void __launch_bounds__({}, {}) {}(const __grid_constant__ Operands operands) "
        "{{\nconst auto at = [&](int i) {{ return static_cast<Plan::T*>(operands.at[i]); }};\n"
        "Plan::T *narrow = at({}), *weight = at(1), *wide = at({});\n"
        "auto* const partial = static_cast<float*>(operands.at[3]);\n"
        "FewChannels<Plan>::{}<{}>({});\n}}\n",
        plan(), threads, 512 / threads, name, narrow_, wide_, function, parts, arguments);
    return {{std::move(text), std::move(name)},
            {.blocks = static_cast<int>(blocks), .threads = threads, .early = true}};
  }

  const ConvolutionCall& call_;
  bool back_;
  size_t narrow_;
  size_t wide_;
  View weight_;  // with the wide channels first
};

}  // namespace

ConvolutionKernels few_channels_kernels(const ConvolutionCall& call) {
  const Sides sides(call);
  return sides.suit() ? sides.kernels() : ConvolutionKernels();
}

}  // namespace stepgraph::loops
