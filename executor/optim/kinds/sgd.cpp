#include <torch/optim/sgd.h>

#include "stepgraph/executor/optim/kinds/register.h"

namespace stepgraph::formula {
namespace {

struct Sgd {
  using Optimizer = torch::optim::SGD;
  using Options = torch::optim::SGDOptions;
  using State = torch::optim::SGDParamState;
  enum Setting : uint8_t { momentum, dampening, nesterov };
  enum Coefficient : uint8_t { keep, take, lookahead };

  static auto fields(Options& o) { return std::tie(o.momentum(), o.dampening(), o.nesterov()); }
  static auto moments(State& state) { return std::array{&state.momentum_buffer()}; }

  // Without momentum torch leaves the moment alone, and steps by the gradient. So does a lookahead
  // that is too small to add anything.
  template <typename T>
  static T advance(const T* s, T rate, T count, T* c) {
    const auto idle = equals(s[momentum], 0);
    const auto first = equals(count, 1);
    const T zero = like(rate, 0);
    const T one = like(rate, 1);
    c[keep] = where(idle, one, where(first, zero, s[momentum]));
    c[take] = where(idle, zero, where(first, one, one - s[dampening]));
    c[lookahead] = where(idle, like(rate, 2e-38), s[nesterov] * s[momentum]);
    return rate;
  }

  template <typename T>
  static T direction(const T* c, T gradient, const Moments<T>& m) {
    if (m[0] == nullptr) return gradient;
    *m[0] = add_product(c[take] * gradient, c[keep], *m[0]);
    return where(equals(c[lookahead], 0), *m[0], add_product(gradient, c[lookahead], *m[0]));
  }
};

std::optional<std::string> fault_of_nesterov(const double* s) {
  if (s[Sgd::nesterov] == 0 || (s[Sgd::momentum] != 0 && s[Sgd::dampening] == 0))
    return std::nullopt;
  return "Nesterov momentum needs a `momentum` above 0 and no `dampening`.";
}

const RegisterOptimizer<Sgd> sgd({
    .name = "SGD",
    .settings = {{"momentum", Range::non_negative, {0}, "How much of the last step a step keeps."},
                 {"dampening", Range::fraction, {0}, "Dampens SGD's momentum."},
                 {"nesterov", Range::flag, {0}, "Nesterov momentum.", fault_of_nesterov}},
    .moments = {{"momentum_buffer", Sgd::momentum, /*may_idle=*/true}},
});

}  // namespace
}  // namespace stepgraph::formula
