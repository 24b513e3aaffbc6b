#include <random>

#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/autograd/autograd.h>

#include "stepgraph/executor/compile.h"
#include "stepgraph/graphs/torch/bridge.h"
#include "stepgraph/kernels/small_matmul.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/support/tensors.h"

namespace stepgraph {
namespace {

using at::Tensor;

// Small whole numbers, whose products are exact in any type and order.
Tensor whole_numbers(at::IntArrayRef sizes, at::ScalarType type, c10::Device device) {
  return at::randint(-1, 2, sizes, at::dtype(type).device(device));
}

DEVICE_SUITE(Matmuls);

TEST_P(Matmuls, WithAReluPassNanOn) {
  const MathModeGuard tf32({.tf32_matmul = true});
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for (const int64_t rows : {32, 1024}) {
      const Tensor x = whole_numbers({rows, 64}, type, device());
      const Tensor w = whole_numbers({rows, 64}, type, device());
      x[3][5] = NAN;
      const auto step = [&] { return at::linear(x, w, w.select(1, 0).clone()).relu(); };
      const Tensor result = compile(step, {}, {.device = device()}).replay().output();
      EXPECT_TRUE(result.nan_to_num(-7).equal(step().nan_to_num(-7))) << type << rows;
    }
  }
}

TEST_P(Matmuls, WithUnalignedSizesArePaddedAndStayExact) {
  const Tensor x = test::parameter(whole_numbers({251, 131}, at::kHalf, device()));
  const Tensor w = test::parameter(whole_numbers({301, 131}, at::kHalf, device()));
  const Tensor b = test::parameter(whole_numbers({301}, at::kHalf, device()));
  const Tensor above = whole_numbers({251, 301}, at::kHalf, device());
  const auto step = [&] {
    const Tensor y = at::linear(x, w, b) * 2;
    std::vector<Tensor> results = torch::autograd::grad({y}, {x, w, b}, {above});
    results.push_back(y.detach());
    return results;
  };
  Executor executor = compile(step, {}, {.device = device(), .order_seed = 1});
  EXPECT_THAT(executor.explain(), testing::HasSubstr("f16[251, 304]"));
  EXPECT_TRUE(test::are_close(executor.replay().outputs(), step()));
}

struct Matrix {
  Tensor values;
  MatrixLayout layout;
};

// With NaN all round it.
Matrix random_matrix(int64_t batch, int64_t rows, int64_t columns, at::ScalarType type,
                     bool by_rows, std::mt19937& random) {
  const int64_t offset = random() % 4 == 0 ? 1 : 0;
  const int64_t inner = by_rows ? columns : rows;
  const int64_t leading = random() % 3 == 0 ? inner + offset : (inner + offset + 7) / 8 * 8;
  const Tensor memory =
      at::full({batch, by_rows ? rows : columns, leading}, NAN, at::dtype(type).device(at::kCUDA));
  const Tensor stored = memory.narrow(2, offset, inner);
  stored.copy_(whole_numbers(stored.sizes(), type, at::kCUDA));
  return {
      by_rows ? stored : stored.mT(),
      {by_rows, leading, memory.stride(0), offset == 0 ? 16 : static_cast<int>(memory.itemsize())}};
}

TEST(GpuSmallMatmuls, AreExactInEachTileTypeAndLayout) {
  REQUIRE_GPU();
  constexpr std::array<int64_t, 8> sizes{2, 7, 16, 27, 64, 100, 250, 256};
  constexpr std::array<std::pair<Element, at::ScalarType>, 3> types{
      {{Element::f32, at::kFloat}, {Element::bf16, at::kBFloat16}, {Element::f16, at::kHalf}}};
  for (uint32_t seed = 0; seed < 36; ++seed) {
    std::mt19937 random(seed);
    const auto size = [&] { return sizes.at(random() % sizes.size()); };
    const auto [element, type] = types.at(seed % 3);
    MatmulShape shape{element, true,   std::array<int64_t, 3>{1, 3, 40}.at(random() % 3),
                      size(),  size(), size()};
    const Matrix left =
        random_matrix(shape.batch, shape.rows, shape.depth, type, seed % 2 == 0, random);
    const Matrix right =
        random_matrix(shape.batch, shape.depth, shape.columns, type, seed % 4 < 2, random);
    const Matrix out = random_matrix(shape.batch, shape.rows, shape.columns, type, true, random);
    const Tensor bias = whole_numbers({shape.columns}, type, at::kCUDA);
    shape.out = out.layout;
    shape.left = left.layout;
    shape.right = right.layout;
    shape.bias_alignment = 16;
    shape.relu = seed % 5 == 0;
    const Tensor sums = at::bmm(left.values.to(at::kDouble), right.values.to(at::kDouble)) + bias;
    const Tensor all = out.values.as_strided({shape.batch * out.layout.batch_stride}, {1}, 0);
    for (const MatmulTile& tile : small_matmul_tiles(shape)) {
      all.fill_(NAN);
      launch_small_matmul(
          shape, tile,
          {out.values.data_ptr(), left.values.data_ptr(), right.values.data_ptr(), bias.data_ptr()},
          c10::cuda::getCurrentCUDAStream());
      EXPECT_TRUE(test::is_close(out.values, shape.relu ? sums.relu() : sums)) << shape.key();
      EXPECT_EQ(test::number(all.isfinite().sum()), sums.numel()) << shape.key();
    }
  }
}

}  // namespace
}  // namespace stepgraph
