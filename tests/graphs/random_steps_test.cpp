#include <array>

#include "stepgraph/executor/compile.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/support/property.h"
#include "stepgraph/tests/support/tensors.h"

namespace stepgraph {
namespace {

using Instruction = std::array<uint8_t, 4>;
using Code = std::vector<Instruction>;

constexpr int64_t side = 4;

// A step of views, in-place writes and calls that repeat. Its values are all side × side, and the
// first ones overlap in one storage that outlives it.
std::vector<at::Tensor> interpret(const Code& code, const at::Tensor& input,
                                  const at::Tensor& state) {
  std::vector<at::Tensor> values{input, state.narrow(0, 0, side), state.narrow(0, 2, side),
                                 state.narrow(0, side, side)};
  for (const auto [what, first, second, third] : code) {
    at::Tensor a = values[values.size() - 1 - first % values.size()];
    const at::Tensor b = values[values.size() - 1 - second % values.size()];
    const int64_t row = third % side;
    const at::Tensor apart = a.is_alias_of(b) ? b.clone() : b;  // ATen refuses partial overlap
    switch (what % 16) {
      case 0:
        values.push_back(a + b);
        break;
      case 1:
        values.push_back(a.sin());
        break;
      case 2:
        values.push_back(at::mm(a, b).tanh());
        break;
      case 3:
        values.push_back(a.t());
        break;
      case 4:
        values.push_back(at::cat({a, b}).narrow(0, row, side));
        break;
      case 5:
        values.push_back(at::zeros({side, side}, input.options()));
        break;
      case 6:
        values.push_back(at::rand({side, side}, input.options()));
        break;
      case 7:
        values.push_back(at::empty_like(a).copy_(b));
        break;
      case 8:
        values.push_back(std::get<0>(a.sort(row % 2)));
        break;
      case 9:
        values.push_back(a.sum(0, true).expand({side, side}) * b.cos());
        break;
      case 10:
        a.mul_(0.5).add_(apart, 0.25);
        break;
      case 11:
        a.select(row % 2, row).fill_(third / 64.0);
        break;
      case 12:
        a.select(0, row).copy_(apart.select(1, row));
        break;
      case 13:
        at::cos_out(a, apart);
        break;
      case 14:
        a.diagonal().uniform_();
        break;
      default:
        at::Tensor grown = at::empty({0}, input.options());
        values.push_back(at::sub_out(grown, a, b));
    }
  }
  // Copies, so that they do not change with the next step. The other values are dead or scratch.
  return {values.back().clone(), values[values.size() / 2].clone()};
}

void expect_eager_results(const Code& code, c10::Device device, const CompileOptions& options,
                          int steps) {
  at::manual_seed(1);
  const at::Tensor state = at::randn({2 * side, side}, device);
  const at::Tensor eager_state = state.clone();
  const auto step = [&](const at::Tensor& input) { return interpret(code, input, state); };
  Executor executor = compile(step, {at::zeros({side, side}, device)}, options);

  for (int i = 0; i < steps; ++i) {
    const at::Tensor input = at::randn({side, side}, device);
    const at::Tensor eager_input = input.clone();
    at::manual_seed(i);
    std::vector<at::Tensor> actual = executor.replay({input}).outputs();
    actual.insert(actual.end(), {input, state, at::rand({2}, device)});
    at::manual_seed(i);
    std::vector<at::Tensor> expected = interpret(code, eager_input, eager_state);
    expected.insert(expected.end(), {eager_input, eager_state, at::rand({2}, device)});
    // A GPU's kernels add in another order than ATen's.
    const testing::AssertionResult same =
        test::are_close(actual, expected, device.is_cuda() ? 1e-5 : 0);
    if (!same) RC_FAIL(same.message() + ("\n" + describe(executor.plan())));
  }
}

DEVICE_SUITE(RandomSteps);

TEST_P(RandomSteps, GiveEagersResultInEveryOrderThatTheScheduleAllows) {
  test::check_property(7, 200, [](const Code& code, uint8_t streams, uint16_t order_seed) {
    expect_eager_results(
        code, device(), {.streams = {.max_streams = streams % 8 + 1}, .order_seed = order_seed}, 6);
  });
}

}  // namespace
}  // namespace stepgraph
