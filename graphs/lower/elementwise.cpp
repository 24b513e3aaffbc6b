// Whether a number is rounded to a 16-bit tensor's type before it is used depends on the operator
// and on the device. Each rule does what ATen's kernel does.
#include <cmath>

#include "stepgraph/graphs/lower/formula.h"

namespace stepgraph::lower {
namespace {

Rule binary(Op op, Types types = Types::any) {
  return rule(types, [=](const Operands& x) { return apply(op, {x[0], x[1]}); }, 2);
}

// Of a wider second operand with one element, ATen's CPU kernels keep digits that its GPU ones
// drop.
Value second_factor(const Operands& x) {
  const View* by = x.site().node().arguments[1].get<View>();
  need(by == nullptr || by->numel() > 1 || by->dtype == x.common() || !loops::is_half(x.common()));
  return x[1];
}

Value multiply(const Operands& x) {
  const Value first = x.site().on_cpu() ? x.rounded(0) : x[0];
  return first * second_factor(x);
}

Value divide(const Operands& x) {
  const Value dividend = x.rounded(0);
  return x.is_number(1) ? divided(x.site(), dividend, x.site().number(1))
                        : dividend / second_factor(x);
}

Rule comparison(Op op, bool swapped) {
  return [=](Site& site) {
    write(site, promoted_type(site, 2), [&](const Operands& x) {
      return apply(op, {x.rounded(swapped ? 1 : 0), x.rounded(swapped ? 0 : 1)});
    });
  };
}

// x[first] + sign × alpha × x[second]
Rule added(size_t first, size_t second, double sign) {
  const auto formula = [=](const Operands& x) {
    const double alpha = x.site().number(2);
    const bool rounds = x.site().on_cpu() && loops::is_half(x.common());
    const auto term = [&](size_t place) { return rounds ? x.rounded(place) : x[place]; };
    if (alpha == 1) return apply(sign > 0 ? Op::add : Op::sub, {term(first), term(second)});
    // The CPU rounds alpha, and the product only in the elements after its last whole vector.
    int exponent = 0;
    need(x.common() != DType::boolean &&
         (!rounds || std::frexp(std::abs(alpha), &exponent) == 0.5));
    return add_product(term(first), term(second), term(second).like(sign * alpha));
  };
  return rule(Types::any, formula, 2);
}

Value power(const Operands& operands) {
  const Value x = operands[0];
  const double exponent = operands.site().number(1);
  const DType type = operands.common();
  const auto in_general = [&] { return apply(Op::pow, {x, operands.rounded(1)}); };
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (operands.site().on_cpu() && type == DType::f16) return in_general();
  if (exponent == 3) return (x * x).to(type) * x;
  if (exponent == -1) return x.like(1) / x;
  if (exponent == -2) return x.like(1) / (x * x).to(type);
  if (exponent == 0.5 || exponent == -0.5) return apply(exponent > 0 ? Op::sqrt : Op::rsqrt, {x});
  return in_general();
}

Value clamp(const Operands& x) {
  const Value raised = x.site().given(1) ? apply(Op::maximum, {x[0], x[1]}) : x[0];
  return x.site().given(2) ? apply(Op::minimum, {raised, x[2]}) : raised;
}

Value sign(const Operands& x) {
  const Value zero = x[0].like(0);
  return above(x[0], zero).to(zero.type()) - above(zero, x[0]).to(zero.type());
}

// From the nearer end, so that weights of 0 and 1 give the ends exactly.
Value lerp_by_tensor(const Operands& x) {
  const Value near = above(x[2].like(0.5), apply(Op::abs, {x[2]}));
  return add_product(where(near, x[0], x[1]), x[1] - x[0], where(near, x[2], x[2] + -1));
}

const RegisterRules arithmetic_table({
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
    {"hardtanh", real(clamp)},
    {"clamp.Tensor", real(clamp, 3)},
    {"clamp_min.Tensor", binary(Op::maximum, Types::floating)},
    {"clamp_max.Tensor", binary(Op::minimum, Types::floating)},
    {"sign", real(sign)},
    {"sgn", real(sign)},
    {"lerp.Tensor", real(lerp_by_tensor, 3)},
    {"addcmul", real([](const Operands& x) { return x[0] + x[1] * x[2] * x.site().number(3); }, 3)},
    {"addcdiv", real([](const Operands& x) { return x[0] + x[1] / x[2] * x.site().number(3); }, 3)},
    {"lerp.Scalar", real(
                        [](const Operands& x) {
                          const double weight = x.site().number(2);
                          const bool near = weight > -0.5 && weight < 0.5;
                          const Value share = x[0].like(near ? weight : weight - 1);
                          return add_product(x[near ? 0 : 1], x[1] - x[0], share);
                        },
                        2)},
    {"where.self", rule(Types::any, [](const Operands& x) { return where(x.raw(0), x[1], x[2]); })},
    {"masked_fill.Scalar",
     rule(Types::any, [](const Operands& x) { return where(x.raw(1), x[2], x[0]); })},
    {"logical_not", unary(Op::logical_not, Types::boolean)},
    {"bitwise_not", unary(Op::logical_not, Types::boolean)},
    {"logical_and", binary(Op::logical_and, Types::boolean)},
    {"logical_or", binary(Op::logical_or, Types::boolean)},
    {"bitwise_and.Tensor", binary(Op::logical_and, Types::boolean)},
    {"bitwise_or.Tensor", binary(Op::logical_or, Types::boolean)},
});

Rules rules_with_overload(const std::string& overload) {
  return {
      {"add" + overload, added(0, 1, 1)},
      {"sub" + overload, added(0, 1, -1)},
      {"rsub" + overload, added(1, 0, -1)},
      {"mul" + overload, rule(Types::any, multiply, 2)},
      {"div" + overload, real(divide, 2)},
      {"eq" + overload, comparison(Op::eq, false)},
      {"ne" + overload, comparison(Op::ne, false)},
      {"lt" + overload, comparison(Op::lt, false)},
      {"le" + overload, comparison(Op::le, false)},
      {"gt" + overload, comparison(Op::lt, true)},
      {"ge" + overload, comparison(Op::le, true)},
  };
}

const RegisterRules with_tensors(rules_with_overload(".Tensor"));
const RegisterRules with_numbers(rules_with_overload(".Scalar"));

}  // namespace
}  // namespace stepgraph::lower
