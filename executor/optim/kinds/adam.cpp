#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>

#include "stepgraph/executor/optim/kinds/register.h"

namespace stepgraph::formula {
namespace {

struct AdamFormula {
  enum Setting : uint8_t { beta1, beta2, eps, amsgrad };
  enum Coefficient : uint8_t { keep1, take1, keep2, take2, unbias2, least };

  static auto fields(auto& o) {
    return std::tie(std::get<0>(o.betas()), std::get<1>(o.betas()), o.eps(), o.amsgrad());
  }
  static auto moments(auto& state) {
    return std::array{&state.exp_avg(), &state.exp_avg_sq(), &state.max_exp_avg_sq()};
  }

  template <typename T>
  static T advance(const T* s, T rate, T count, T* c) {
    c[keep1] = s[beta1];
    c[take1] = 1 - s[beta1];
    c[keep2] = s[beta2];
    c[take2] = 1 - s[beta2];
    c[unbias2] = like(rate, 1) / sqrt(1 - pow(s[beta2], count));
    c[least] = s[eps];
    return rate / (1 - pow(s[beta1], count));
  }

  template <typename T>
  static T direction(const T* c, T gradient, const Moments<T>& m) {
    const auto [mean, square, largest] = m;
    *mean = add_product(c[take1] * gradient, c[keep1], *mean);
    *square = add_product(c[take2] * gradient * gradient, c[keep2], *square);
    if (largest != nullptr) *largest = maximum(*largest, *square);
    return *mean / add_product(c[least], sqrt(largest != nullptr ? *largest : *square), c[unbias2]);
  }
};

struct Adam : AdamFormula {
  using Optimizer = torch::optim::Adam;
  using Options = torch::optim::AdamOptions;
  using State = torch::optim::AdamParamState;
};

struct AdamW : AdamFormula {
  using Optimizer = torch::optim::AdamW;
  using Options = torch::optim::AdamWOptions;
  using State = torch::optim::AdamWParamState;
};

OptimizerKind adam_kind(std::string name, double weight_decay, bool decoupled) {
  return {
      .name = std::move(name),
      .default_weight_decay = weight_decay,
      .decoupled = decoupled,
      .settings =
          {{"betas", Range::proper_fraction, {0.9, 0.999}, "How slowly Adam's two moments move."},
           {"eps", Range::non_negative, {1e-8}, "Added to the denominator."},
           {"amsgrad", Range::flag, {0}, "Divide by the largest second moment so far."}},
      .moments = {{"exp_avg"}, {"exp_avg_sq"}, {"max_exp_avg_sq", AdamFormula::amsgrad}},
  };
}

const RegisterOptimizer<Adam> adam(adam_kind("Adam", 0, false));
const RegisterOptimizer<AdamW> adamw(adam_kind("AdamW", 0.01, true));

}  // namespace
}  // namespace stepgraph::formula
