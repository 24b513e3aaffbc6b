// Convolution and pooling, in one or two dimensions as the input has them.

#include <cstdint>
#include <tuple>
#include <vector>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/support/text.h"
#include "stepgraph/trainer/layers/layer.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"

namespace stepgraph::layers {
namespace {

using namespace types;

Type sizes(int64_t least = 1) {
  return one_or_list(integer(least, limits::size), 2);
}

const Shape& spatial_input(const Context& layer) {
  return layer.floats(2, 3, "[rows, channels, length] or [rows, channels, height, width]");
}

// A key's value for each of the input's spatial dimensions.
Shape for_each_dimension(const Context& layer, const char* key) {
  const Shape& input = spatial_input(layer);
  Shape values = layer[key].integers();
  if (values.size() > input.size() - 1) {
    layer.fail(fmt::format("the input {} has one dimension after its channels. Give one number.",
                           describe(input)),
               key);
  }
  const int64_t first = values[0];
  values.resize(input.size() - 1, first);
  return values;
}

struct Window {
  Shape kernel;
  Shape stride;
  Shape padding;
  Shape dilation;

  bool is_1d() const { return kernel.size() == 1; }

  Shape output(const Context& layer) const {
    Shape shape = spatial_input(layer);
    for (size_t i = 0; i < kernel.size(); ++i) {
      const int64_t room = shape[i + 1] + (2 * padding[i]) - (dilation[i] * (kernel[i] - 1)) - 1;
      if (room < 0) {
        layer.fail(fmt::format("a kernel of {} does not fit in the input {}. Use a smaller one, or "
                               "more `padding`.",
                               format_shape(kernel), describe(spatial_input(layer))),
                   "kernel");
      }
      shape[i + 1] = (room / stride[i]) + 1;
    }
    return shape;
  }
};

Layer build_conv(Context& layer) {
  const Shape& input = spatial_input(layer);
  const Window window{for_each_dimension(layer, "kernel"), for_each_dimension(layer, "stride"),
                      for_each_dimension(layer, "padding"), for_each_dimension(layer, "dilation")};
  const int64_t out = layer["out"].integer;
  const int64_t groups = layer["groups"].integer;
  if (input[0] % groups != 0 || out % groups != 0) {
    layer.fail(fmt::format("{} groups must divide both the {} channels of the input {} and the {} "
                           "of the output. Change one of them.",
                           groups, input[0], describe(input), out),
               "groups");
  }
  Shape shape = window.output(layer);
  shape[0] = out;
  Shape weight_shape{out, input[0] / groups};
  for (const int64_t size : window.kernel) weight_shape.push_back(size);
  layer.autocast_parameters();
  const at::Tensor& weight = layer.declare("weight", weight_shape, Role::weight);
  const at::Tensor& bias = layer.declare_if(layer["bias"].flag, "bias", {out}, Role::bias);

  const bool channels_last = layer.file().channels_last;
  const auto forward = [&weight, &bias, window, groups, channels_last](const at::Tensor& x) {
    const auto& [kernel, stride, padding, dilation] = window;
    if (window.is_1d()) return at::conv1d(x, weight, bias, stride, padding, dilation, groups);
    // Only the first convolution copies: the later ones get this layout.
    return at::conv2d(channels_last ? x.contiguous(at::MemoryFormat::ChannelsLast) : x, weight,
                      bias, stride, padding, dilation, groups);
  };
  return unary({shape}, forward, [&weight, &bias] { initialise_affine(weight, bias); });
}

const Kind conv("conv", "nn.Conv1d or nn.Conv2d.",
                {required("out", size(), "The output's channels."),
                 key("kernel", sizes(), "The kernel's size.", "3"),
                 key("stride", sizes(), "The step between two windows.", "1"),
                 key("padding", sizes(0), "Zeros on each side.", "0"),
                 key("dilation", sizes(), "The step between a kernel's elements.", "1"),
                 key("groups", size(), "Groups of channels that stay apart.", "1"),
                 key("bias", boolean(), "Whether it adds a bias.", "true")},
                "out", build_conv);

std::vector<Key> pool_keys() {
  return {required("kernel", sizes(), "The window's size."),
          key("stride", sizes(), "The step between two windows. By default the window's size."),
          key("padding", sizes(0), "Padding on each side.", "0")};
}

Window pool_window(const Context& layer) {
  const bool has_stride = layer.options().find("stride") != nullptr;
  Window window{for_each_dimension(layer, "kernel"),
                for_each_dimension(layer, has_stride ? "stride" : "kernel"),
                for_each_dimension(layer, "padding")};
  window.dilation.assign(window.kernel.size(), 1);
  for (size_t i = 0; i < window.kernel.size(); ++i) {
    if (window.padding[i] > window.kernel[i] / 2) {
      layer.fail("padding may be at most half of the kernel. Lower it.", "padding");
    }
  }
  return window;
}

const Kind max_pool("max_pool", "nn.MaxPool1d or nn.MaxPool2d.", pool_keys(), "kernel",
                    [](Context& layer) {
                      layer.traits().kinks = true;
                      const Window w = pool_window(layer);
                      return unary({w.output(layer)}, [w](const at::Tensor& x) {
                        if (!w.is_1d()) return at::max_pool2d(x, w.kernel, w.stride, w.padding);
                        // Without gradients, the CPU's max_pool1d bypasses the dispatcher.
                        return std::get<0>(
                            at::max_pool1d_with_indices(x, w.kernel, w.stride, w.padding));
                      });
                    });

const Kind avg_pool("avg_pool", "nn.AvgPool1d or nn.AvgPool2d.", pool_keys(), "kernel",
                    [](Context& layer) {
                      const Window w = pool_window(layer);
                      return unary({w.output(layer)}, [w](const at::Tensor& x) {
                        return w.is_1d() ? at::avg_pool1d(x, w.kernel, w.stride, w.padding)
                                         : at::avg_pool2d(x, w.kernel, w.stride, w.padding);
                      });
                    });

Layer build_adaptive_pool(Context& layer, bool maximum) {
  const Shape size = for_each_dimension(layer, "size");
  Shape shape{spatial_input(layer)[0]};
  for (const int64_t length : size) shape.push_back(length);
  layer.traits().kinks |= maximum;
  return unary({shape}, [size, maximum](const at::Tensor& x) -> at::Tensor {
    const bool is_1d = size.size() == 1;
    if (!maximum)
      return is_1d ? at::adaptive_avg_pool1d(x, size) : at::adaptive_avg_pool2d(x, size);
    return std::get<0>(is_1d ? at::adaptive_max_pool1d(x, size) : at::adaptive_max_pool2d(x, size));
  });
}

Key size_key() {
  return key("size", sizes(), "The output's size.", "1");
}

const Kind adaptive_avg_pool("adaptive_avg_pool", "nn.AdaptiveAvgPool1d or nn.AdaptiveAvgPool2d.",
                             {size_key()}, "size",
                             [](Context& layer) { return build_adaptive_pool(layer, false); });

const Kind adaptive_max_pool("adaptive_max_pool", "nn.AdaptiveMaxPool1d or nn.AdaptiveMaxPool2d.",
                             {size_key()}, "size",
                             [](Context& layer) { return build_adaptive_pool(layer, true); });

}  // namespace
}  // namespace stepgraph::layers
