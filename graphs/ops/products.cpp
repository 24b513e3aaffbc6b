#include "stepgraph/graphs/ops/products.h"

#include <ATen/ATen.h>

namespace stepgraph::loops {
namespace {

// For each window along one side, the pixel at a tap.
at::Tensor at_tap(const at::Tensor& images, int64_t dimension, const WindowAxis& axis,
                  int64_t tap) {
  const int64_t pixels = images.size(dimension);
  const at::Tensor wanted =
      at::arange(axis.windows, at::kLong) * axis.stride + (axis.first + tap * axis.dilation);
  const at::Tensor inside = wanted.clamp(0, pixels - 1);
  return images.index_select(dimension, inside)
      .index_fill_(dimension, (wanted != inside).nonzero().flatten(), 0);
}

at::Tensor convolve(const Windows& windows, const at::Tensor& images, const at::Tensor& filter) {
  const auto& [down, across] = windows;
  at::Tensor sum = at::zeros({}, images.options());
  for (int64_t tap = 0; tap < filter.size(0); ++tap) {
    const at::Tensor rows = at_tap(images, 1, down, tap / across.taps);
    sum = sum + at_tap(rows, 2, across, tap % across.taps).matmul(filter[tap]);
  }
  return sum;
}

at::Tensor multiply_groups(const Product& product, const at::Tensor& left, const at::Tensor& right,
                           const at::Tensor& offsets) {
  const bool by_rows = product.groups == Groups::rows;
  at::Tensor all = at::zeros({product.batch, product.rows, right.size(-1)}, left.options());
  for (int64_t group = 0, begin = 0; group < offsets.numel(); ++group) {
    const auto end = offsets[group].item<int64_t>();
    const auto own = [&](const at::Tensor& matrix, int64_t dimension) {
      return matrix.narrow(dimension, begin, end - begin);
    };
    if (by_rows) {
      own(all[0], 0).copy_(own(left, 0).mm(right[group]));
    } else {
      all[group].copy_(own(left, 1).mm(own(right, 0)));
    }
    begin = end;
  }
  return all;
}

}  // namespace

at::Tensor multiply_by_aten(const Product& product, const at::Tensor& left, const at::Tensor& right,
                            std::span<const at::Tensor> operands) {
  if (product.windows) return convolve(*product.windows, left, right);
  if (product.offsets == nullptr) return at::matmul(left, right);
  return multiply_groups(product, left, right, operands[product.offsets->view.buffer]);
}

}  // namespace stepgraph::loops
