#include "stepgraph/graphs/matmuls/multiplication.h"

#include <algorithm>

#include "stepgraph/graphs/loops/convolution.h"
#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::matmuls {
namespace {

using own_calls::Convolution;
using own_calls::Matmul;
using own_calls::ScaledMatmul;
using own_calls::view_at;

std::optional<View> given(const Node& call, size_t place) {
  const View* view = call.arguments[place].get<View>();
  return view != nullptr ? std::optional(*view) : std::nullopt;
}

// Tensor cores keep fewer bits of an FP8 sum, so backward's long ones stay with cuBLASLt, which
// carries them over to float32 at intervals.
std::optional<Multiplication> of_scaled_matmul(const Node& call) {
  constexpr int64_t longest_fast_sum = 1024;
  if (!*call.arguments[ScaledMatmul::fast_accumulation].get<bool>() &&
      view_at(call, ScaledMatmul::left).sizes[1] > longest_fast_sum)
    return std::nullopt;
  return Multiplication{.out = view_at(call, ScaledMatmul::out),
                        .left = view_at(call, ScaledMatmul::left),
                        .right = view_at(call, ScaledMatmul::right),
                        .bias = given(call, ScaledMatmul::bias),
                        .scales = {view_at(call, ScaledMatmul::left_scale),
                                   view_at(call, ScaledMatmul::right_scale)}};
}

std::optional<Multiplication> of_grouped_matmul(const Node& call) {
  enum : uint8_t { left, right, offsets, bias };
  const std::optional<View> ends = given(call, offsets);
  if (!call.results[0] || call.results[0]->numel() == 0 || !ends || given(call, bias) ||
      view_at(call, left).sizes.size() != 2 || ends->strides != std::vector<int64_t>{1} ||
      !loops::is_half(view_at(call, left).dtype))
    return std::nullopt;
  return Multiplication{.out = *call.results[0],
                        .left = view_at(call, left),
                        .right = view_at(call, right),
                        .offsets = ends};
}

View pixels_of(const View& images, const std::vector<int64_t>& sizes) {
  View pixels = contiguous_view(images.buffer, images.dtype, sizes);
  pixels.offset = images.offset;
  return pixels;
}

// A matrix for each tap, if the taps are evenly spaced.
std::optional<View> by_tap(const View& filter) {
  View taps = filter;
  taps.sizes.resize(2);
  taps.strides.resize(2);
  taps = coalesced(taps);
  if (taps.sizes.size() > 1) return std::nullopt;
  if (taps.sizes[0] == 1) taps.strides[0] = std::max(filter.strides[2], filter.strides[3]);
  taps.sizes.insert(taps.sizes.end(), {filter.sizes[2], filter.sizes[3]});
  taps.strides.insert(taps.strides.end(), {filter.strides[2], filter.strides[3]});
  return taps;
}

// With a stride of 1, the input's gradient is a convolution whose taps run backwards.
std::optional<Multiplication> of_convolution(const Node& node, Rewriter& rewriter) {
  const auto call = loops::ConvolutionCall::of(node);
  const bool is_forward = call.wanted == Convolution::output;
  if (call.groups != 1 || call.wanted == Convolution::weight ||
      (!is_forward && call.stride != std::array<int64_t, 2>{1, 1}))
    return std::nullopt;
  const View& from = call.tensors.at(Convolution::output - call.wanted);
  const View& to = call.tensors.at(call.wanted);
  if (!loops::is_dense_with_channels_last(from) || !loops::is_dense_with_channels_last(to))
    return std::nullopt;
  const View filter = permuted(call.tensors[Convolution::weight],
                               is_forward ? std::vector{2, 3, 1, 0} : std::vector{2, 3, 0, 1});
  Multiplication made{
      .out = pixels_of(to, {to.numel() / to.sizes[1], to.sizes[1]}),
      .left = pixels_of(from, permuted(from, {0, 2, 3, 1}).sizes),
      .bias = given(node, Convolution::bias),
      .tf32 = to.dtype == DType::f32 && node.math.tf32_convolution && is_tf32_allowed()};
  const int64_t sign = is_forward ? 1 : -1;
  for (size_t side = 0; loops::WindowAxis& axis : made.windows.emplace()) {
    axis = {to.sizes[2 + side], filter.sizes[side], call.stride.at(side),
            -sign * call.padding.at(side), sign * call.dilation.at(side)};
    ++side;
  }
  std::optional<View> right = by_tap(filter);
  if (!right || !loops::suits_copies(*right) || (made.tf32 && right->strides[1] != 1)) {
    const View copy = add_aligned_matrices(rewriter, filter, false);
    made.preparations = {{copy_call(copy, filter, node)}};
    right = by_tap(copy);
  }
  made.right = right.value();
  return made;
}

}  // namespace

Multiplication Multiplication::of_matmul(const Node& call) {
  const View& out = view_at(call, Matmul::out);
  return {.out = out,
          .left = view_at(call, Matmul::left),
          .right = view_at(call, Matmul::right),
          .bias = given(call, Matmul::bias),
          .relu = *call.arguments[Matmul::relu].get<bool>(),
          .tf32 = out.dtype == DType::f32 && call.math.tf32_matmul && is_tf32_allowed()};
}

std::optional<Multiplication> Multiplication::of(const Node& call, Rewriter& rewriter) {
  if (call.fence) return std::nullopt;
  if (call.op == Matmul::op) return of_matmul(call);
  if (call.op == ScaledMatmul::op) return of_scaled_matmul(call);
  if (call.op == "aten::_grouped_mm") return of_grouped_matmul(call);
  if (call.op == Convolution::cudnn_op) return of_convolution(call, rewriter);
  return std::nullopt;
}

Loop Multiplication::loop(int twins) const {
  const int64_t columns = out.sizes.back() / twins;
  const auto share = [&](const View& view, int twin) {
    return narrowed(view, view.sizes.size() - 1, twin * columns, columns);
  };
  lower::Builder builder(share(out, 0).sizes, index_range(0, std::ssize(out.sizes)), columns);
  for (int twin = 0; twin < twins; ++twin) {
    std::vector factors{
        windows ? builder.windows(left, constants_of(*windows)) : builder.factor(left),
        builder.factor(share(right, twin))};
    if (offsets) factors.push_back(builder.factor(*offsets));
    lower::Value value = builder.matmul(factors, tf32);
    if (!scales.empty()) value = value * (builder.load(scales[0]) * builder.load(scales[1]));
    if (bias) value = value + builder.load(share(*bias, twin));
    if (relu) value = lower::apply(Op::maximum, {value.to(out.dtype), value.like(0)});
    builder.store(share(out, twin), value);
  }
  return builder.loop();
}

Node copy_call(const View& to, const View& from, const Node& origin) {
  lower::Builder builder(from);
  builder.store(to, builder.load(from));
  Node call = loops::make_call({builder.loop()}, origin);
  call.parts = {"aten::clone"};
  return call;
}

View add_aligned_matrices(Rewriter& rewriter, const View& like, bool by_rows) {
  const size_t last = like.sizes.size() - 1;
  std::vector<int> order = index_range(0, std::ssize(like.sizes));
  if (!by_rows) std::swap(order[last], order[last - 1]);
  std::vector<int64_t> sizes = permuted(like, order).sizes;
  const int64_t unit = 16 / size_of(like.dtype);
  const int64_t length = std::exchange(sizes[last], ceil_div(sizes[last], unit) * unit);
  return permuted(narrowed(rewriter.add_temporary(like.dtype, sizes), last, 0, length), order);
}

}  // namespace stepgraph::matmuls
