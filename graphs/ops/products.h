#pragma once

#include <span>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/loops/product.h"

namespace stepgraph::loops {

/// For the interpreter: a product by ATen's calls, from its factors in float32.
at::Tensor multiply_by_aten(const Product& product, const at::Tensor& left, const at::Tensor& right,
                            std::span<const at::Tensor> operands);

}  // namespace stepgraph::loops
