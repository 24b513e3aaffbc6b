#include <numbers>

#include "stepgraph/graphs/lower/operands.h"

namespace stepgraph::lower {
namespace {

using Formula = std::function<Value(const Operands&)>;

enum class Types : uint8_t { any, floating, boolean };

void write(Site& site, DType common, const Formula& formula) {
  need(loops::is_supported(common));
  Builder builder(site.result());
  builder.store(site.result(), formula(Operands(site, builder, common)));
  site.emit(builder);
}

// A new result has the common type. A call in place promotes its first `promoted` arguments.
Rule rule(Types types, const Formula& formula, size_t promoted = 1) {
  return [=](Site& site) {
    const DType common = site.returns(0) ? site.result().dtype : promoted_type(site, promoted);
    need(types != Types::floating || loops::is_floating(common));
    need(types != Types::boolean || common == DType::boolean);
    write(site, common, formula);
  };
}

Rule real(const Formula& formula, size_t promoted = 1) {
  return rule(Types::floating, formula, promoted);
}

Rule unary(Op op, Types types = Types::floating) {
  return rule(types, [=](const Operands& x) { return apply(op, {x[0]}); });
}

Rule binary(Op op, Types types = Types::any) {
  return rule(types, [=](const Operands& x) { return apply(op, {x[0], x[1]}); }, 2);
}

// Of a wider second operand with one element, ATen's CPU kernels keep digits that its GPU ones
// drop.
Rule product(Op op, Types types) {
  const auto formula = [=](const Operands& x) {
    const View* by = x.site().node().arguments[1].get<View>();
    need(by == nullptr || by->numel() > 1 || by->dtype == x.common() ||
         loops::widened(x.common()) == x.common() || !loops::is_floating(x.common()));
    return apply(op, {x[0], x[1]});
  };
  return rule(types, formula, 2);
}

Rule comparison(Op op, bool swapped) {
  return [=](Site& site) {
    write(site, promoted_type(site, 2), [&](const Operands& x) {
      return apply(op, {x[swapped ? 1 : 0].to(x.common()), x[swapped ? 0 : 1].to(x.common())});
    });
  };
}

// x[first] + sign × alpha × x[second]
Rule sum(size_t first, size_t second, double sign) {
  const auto formula = [=](const Operands& x) {
    const double alpha = x.site().number(2);
    if (alpha == 1) return apply(sign > 0 ? Op::add : Op::sub, {x[first], x[second]});
    need(x.common() != DType::boolean);
    return apply(Op::add_product, {x[first], x[second], x[second].like(sign * alpha)});
  };
  return rule(Types::any, formula, 2);
}

Value above(Value x, Value limit) {
  return apply(Op::lt, {limit, x});
}

Value sigmoid(Value x) {
  return x.like(1) / (apply(Op::exp, {-x}) + 1);
}

Value power(const Operands& operands) {
  const Value x = operands[0];
  const double exponent = operands.site().number(1);
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == -1) return x.like(1) / x;
  if (exponent == -2) return x.like(1) / (x * x);
  if (exponent == 0.5 || exponent == -0.5) return apply(exponent > 0 ? Op::sqrt : Op::rsqrt, {x});
  return apply(Op::pow, {x, operands[1].to(operands.common())});
}

Value clamp(const Operands& x) {
  const Value raised = x.site().given(1) ? apply(Op::maximum, {x[0], x[1]}) : x[0];
  return x.site().given(2) ? apply(Op::minimum, {raised, x[2]}) : raised;
}

// GELU is x times a distribution function, given here with its derivative.
struct Distribution {
  Value value;
  Value slope;
};

Distribution gelu_distribution(Value x, const Argument& approximation) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  if (*approximation.get<std::string>() != "tanh") {
    return {apply(Op::add_product, {x.like(0.5), x.like(0.5), apply(Op::erf, {x * (1 / sqrt2)})}),
            apply(Op::exp, {x * x * -0.5}) * (inv_sqrtpi / sqrt2)};
  }
  // (1 + tanh(u)) / 2 is logistic(2u), which does not cancel where u is far below 0.
  constexpr double linear = 2 * sqrt2 * inv_sqrtpi;
  constexpr double cubic = 0.044715 * linear;
  const auto polynomial = [&](double of_square) {
    return apply(Op::add_product, {x.like(linear), x * x, x.like(of_square)});
  };
  const Value value = apply(Op::logistic, {x * polynomial(cubic)});
  return {value, value * (1 - value) * polynomial(3 * cubic)};
}

Rules arithmetic_rules() {
  return {
      {"neg", unary(Op::neg, Types::any)},
      {"abs", rule(Types::any,
                   [](const Operands& x) {
                     need(x.common() != DType::boolean);
                     return apply(Op::abs, {x[0]});
                   })},
      {"exp", unary(Op::exp)},
      {"expm1", unary(Op::expm1)},
      {"log", unary(Op::log)},
      {"log1p", unary(Op::log1p)},
      {"sqrt", unary(Op::sqrt)},
      {"rsqrt", unary(Op::rsqrt)},
      {"erf", unary(Op::erf)},
      {"sin", unary(Op::sin)},
      {"cos", unary(Op::cos)},
      {"floor", unary(Op::floor)},
      {"reciprocal", real([](const Operands& x) { return x[0].like(1) / x[0]; })},
      {"pow.Tensor_Scalar", real(power)},
      {"maximum", binary(Op::maximum)},
      {"minimum", binary(Op::minimum)},
      {"clamp", real(clamp)},
      {"clamp_min", binary(Op::maximum, Types::floating)},
      {"clamp_max", binary(Op::minimum, Types::floating)},
      {"addcmul",
       real([](const Operands& x) { return x[0] + x[1] * x[2] * x.site().number(3); }, 3)},
      {"addcdiv",
       real([](const Operands& x) { return x[0] + x[1] / x[2] * x.site().number(3); }, 3)},
      {"lerp.Scalar", real(
                          [](const Operands& x) {
                            const double weight = x.site().number(2);
                            const bool near = weight > -0.5 && weight < 0.5;
                            const Value share = x[0].like(near ? weight : weight - 1);
                            return apply(Op::add_product, {x[near ? 0 : 1], x[1] - x[0], share});
                          },
                          2)},
      {"where.self",
       rule(Types::any, [](const Operands& x) { return where(x.raw(0), x[1], x[2]); })},
      {"masked_fill.Scalar",
       rule(Types::any, [](const Operands& x) { return where(x.raw(1), x[2], x[0]); })},
      {"logical_not", unary(Op::logical_not, Types::boolean)},
      {"bitwise_not", unary(Op::logical_not, Types::boolean)},
      {"logical_and", binary(Op::logical_and, Types::boolean)},
      {"logical_or", binary(Op::logical_or, Types::boolean)},
      {"bitwise_and.Tensor", binary(Op::logical_and, Types::boolean)},
      {"bitwise_or.Tensor", binary(Op::logical_or, Types::boolean)},
  };
}

Rules activation_rules() {
  return {
      {"relu", real([](const Operands& x) { return apply(Op::maximum, {x[0], x[0].like(0)}); })},
      {"threshold_backward", real([](const Operands& x) {
         return where(apply(Op::le, {x[1], x[2].to(x.common())}), x[0].like(0), x[0]);
       })},
      {"leaky_relu",
       real([](const Operands& x) { return where(above(x[0], x[0].like(0)), x[0], x[0] * x[1]); })},
      {"leaky_relu_backward",
       real([](const Operands& x) { return where(above(x[1], x[1].like(0)), x[0], x[0] * x[2]); })},
      {"hardtanh", real(clamp)},
      {"hardtanh_backward", real([](const Operands& x) {
         const Value flat =
             apply(Op::logical_or, {apply(Op::le, {x[1], x[2]}), apply(Op::le, {x[3], x[1]})});
         return where(flat, x[0].like(0), x[0]);
       })},
      {"tanh", unary(Op::tanh)},
      {"tanh_backward", real([](const Operands& x) {
         return x[0] * apply(Op::add_product, {x[1].like(1), -x[1], x[1]});
       })},
      {"sigmoid", real([](const Operands& x) { return sigmoid(x[0]); })},
      {"sigmoid_backward", real([](const Operands& x) { return x[0] * (1 - x[1]) * x[1]; })},
      {"silu", real([](const Operands& x) { return x[0] / (apply(Op::exp, {-x[0]}) + 1); })},
      {"silu_backward", real([](const Operands& x) {
         const Value gate = sigmoid(x[1]);
         return x[0] * gate * apply(Op::add_product, {gate.like(1), x[1], 1 - gate});
       })},
      {"gelu", real([](const Operands& x) {
         return x[0] * gelu_distribution(x[0], x.site().node().arguments[1]).value;
       })},
      {"gelu_backward", real([](const Operands& x) {
         const auto [value, slope] = gelu_distribution(x[1], x.site().node().arguments[2]);
         return x[0] * apply(Op::add_product, {value, x[1], slope});
       })},
      {"native_dropout_backward", real([](const Operands& x) { return x[1] * x[0] * x[2]; })},
  };
}

}  // namespace

Rules elementwise_rules() {
  Rules rules = arithmetic_rules();
  rules.merge(activation_rules());
  for (const std::string overload : {".Tensor", ".Scalar"}) {
    rules.insert({
        {"add" + overload, sum(0, 1, 1)},
        {"sub" + overload, sum(0, 1, -1)},
        {"rsub" + overload, sum(1, 0, -1)},
        {"mul" + overload, product(Op::mul, Types::any)},
        {"div" + overload, product(Op::div, Types::floating)},
        {"eq" + overload, comparison(Op::eq, false)},
        {"ne" + overload, comparison(Op::ne, false)},
        {"lt" + overload, comparison(Op::lt, false)},
        {"le" + overload, comparison(Op::le, false)},
        {"gt" + overload, comparison(Op::lt, true)},
        {"ge" + overload, comparison(Op::le, true)},
    });
  }
  return rules;
}

}  // namespace stepgraph::lower
