#include <torch/optim/rmsprop.h>

#include "stepgraph/executor/optim/kinds/register.h"

namespace stepgraph::formula {
namespace {

struct RmsProp {
  using Optimizer = torch::optim::RMSprop;
  using Options = torch::optim::RMSpropOptions;
  using State = torch::optim::RMSpropParamState;
  enum Setting : uint8_t { alpha, eps, momentum, centered };
  enum Coefficient : uint8_t { keep, take, least, keep_step };

  static auto fields(Options& o) {
    return std::tie(o.alpha(), o.eps(), o.momentum(), o.centered());
  }
  static auto moments(State& state) {
    return std::array{&state.square_avg(), &state.momentum_buffer(), &state.grad_avg()};
  }

  template <typename T>
  static T advance(const T* s, T rate, T /*count*/, T* c) {
    c[keep] = s[alpha];
    c[take] = 1 - s[alpha];
    c[least] = s[eps];
    c[keep_step] = s[momentum];
    return rate;
  }

  template <typename T>
  static T direction(const T* c, T gradient, const Moments<T>& m) {
    const auto [square, step, mean] = m;
    T spread = *square = add_product(c[take] * gradient * gradient, c[keep], *square);
    if (mean != nullptr) {
      *mean = add_product(c[take] * gradient, c[keep], *mean);
      spread = spread - *mean * *mean;
    }
    const T scaled = gradient / (sqrt(spread) + c[least]);
    if (step != nullptr) *step = add_product(scaled, c[keep_step], *step);
    return step != nullptr ? *step : scaled;
  }
};

const RegisterOptimizer<RmsProp> rmsprop({
    .name = "RMSprop",
    .default_rate = 1e-2,
    .settings = {{"alpha", Range::fraction, {0.99}, "How slowly RMSprop's averages move."},
                 {"eps", Range::non_negative, {1e-8}, "Added to the denominator."},
                 {"momentum", Range::non_negative, {0}, "How much of the last step a step keeps."},
                 {"centered", Range::flag, {0}, "Divide by the gradient's deviation."}},
    .moments = {{"square_avg"},
                {"momentum_buffer", RmsProp::momentum},
                {"grad_avg", RmsProp::centered}},
});

}  // namespace
}  // namespace stepgraph::formula
