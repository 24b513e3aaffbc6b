#include "stepgraph/graphs/loops/product.h"

#include <algorithm>

namespace stepgraph::loops {

int64_t WindowAxis::corner(int64_t window) const {
  return first + window * stride + std::min<int64_t>((taps - 1) * dilation, 0);
}

std::vector<int64_t> constants_of(const Windows& windows) {
  std::vector<int64_t> all;
  for (const WindowAxis& axis : windows)
    all.insert(all.end(), {axis.windows, axis.taps, axis.stride, axis.first, axis.dilation});
  return all;
}

Product::Product(const Loop& loop) : left(&loop.left()), depth(left->view.sizes.back()) {
  for (int value = 0; value < std::ssize(loop.values); ++value) {
    if (!is_matmul(loop.values[value].op)) continue;
    twins.push_back(value);
    rights.push_back(&loop.values[loop.values[value].arguments[1]]);
  }
  if (const std::vector<int>& factors = loop.matmul()->arguments; factors.size() > 2) {
    offsets = &loop.values[factors[2]];
    groups = rights[0]->view.sizes.size() == 3 ? Groups::rows : Groups::depth;
  }
  if (left->op == Op::windows) {
    auto argument = left->arguments.begin();
    const auto next = [&] { return static_cast<int64_t>(loop.values[*argument++].number); };
    for (WindowAxis& axis : windows.emplace()) {
      axis = {next(), next(), next(), next(), next()};
      taps *= axis.taps;
    }
  }
  rows = windows ? loop.rows() : left->view.sizes.rbegin()[1];
  batch = loop.rows() / rows;
}

double Product::terms() const {
  return static_cast<double>(taps * depth) /
         static_cast<double>(groups == Groups::depth ? batch : 1);
}

double Product::operations() const {
  const int64_t columns = std::ssize(twins) * rights[0]->view.sizes.back();
  return 2 * static_cast<double>(batch * rows * columns) * terms();
}

bool has_plain_product(const Loop& loop) {
  const Product product(loop);
  return product.twins.size() == 1 && product.groups == Groups::none && !product.windows &&
         !is_fp8(product.left->type) && !loop.has(Op::low_rank);
}

}  // namespace stepgraph::loops
