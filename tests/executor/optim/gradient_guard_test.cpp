#include "stepgraph/executor/optim/gradient_guard.h"

#include <torch/optim/adam.h>

#include "stepgraph/executor/compile.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/support/tensors.h"

namespace stepgraph {
namespace {

DEVICE_SUITE(GradientGuards);

TEST_P(GradientGuards, LeaveTheOptimizerAsIfASkippedStepHadNotHappened) {
  const auto number = [](double value) { return at::full({2}, value, at::device(device())); };
  const at::Tensor weight = number(1).requires_grad_();
  const at::Tensor stock_weight = number(1).requires_grad_();
  torch::optim::Adam optimizer({weight}, 0.1);
  torch::optim::Adam stock({stock_weight}, 0.1);
  const GradientGuard guard(optimizer, {.loss_scaling = LossScaling{.initial = 1024}});
  const auto step = [&](const at::Tensor& x) {
    optimizer.zero_grad();
    guard.scaled((weight * x).sum()).backward();
    return guard.update();
  };
  Executor executor = compile(step, {number(1)}, {.optimizers = {&optimizer}});

  at::Tensor report;
  for (const double gradient : {1.0, -2.0, HUGE_VAL, 3.0, 4.0}) {
    report = executor.replay({number(gradient)}).output();
    stock_weight.mutable_grad() = number(gradient);
    if (std::isfinite(gradient)) stock.step();
  }
  executor.synchronize();
  EXPECT_TRUE(test::is_close(weight, stock_weight, 1e-6));
  EXPECT_EQ(static_cast<torch::optim::AdamParamState&>(*optimizer.state().begin()->second).step(),
            4);
  const GuardReport last = GuardReport::read(report);
  EXPECT_NEAR(last.norm, 4 * std::sqrt(2), 1e-5);
  EXPECT_EQ(last.loss_scale, 512);
  EXPECT_EQ(last.skipped, 1);
  EXPECT_EQ(last.skipped_in_a_row, 0);
  EXPECT_EQ(GuardReport::read(step(number(NAN))).skipped, 2) << "eagerly";
}

}  // namespace
}  // namespace stepgraph
