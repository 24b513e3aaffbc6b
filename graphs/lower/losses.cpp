#include <cmath>

#include "stepgraph/graphs/lower/rules.h"

namespace stepgraph::lower {
namespace {

enum Reduction : uint8_t { none, mean, sum };  // as ATen numbers them

// A loss of each element by itself.
void reduce(Site& site, int64_t reduction, const std::function<Value(Value, Value)>& formula) {
  const View& input = site.tensor(0);
  const View& result = site.result();
  need(loops::is_floating(result.dtype) && input.sizes == site.tensor(1).sizes);
  need(input.dtype == result.dtype || size_of(input.dtype) < size_of(result.dtype));
  const auto losses = [&](Builder& b) {
    return std::vector{formula(b.load(input).to(result.dtype), b.load(site.tensor(1)))};
  };
  if (reduction == none || input.sizes.empty()) {
    Builder& builder = site.add_loop(result);
    builder.store(result, losses(builder)[0]);
    return;
  }
  sum_over(site, input, std::vector(input.sizes.size(), true), losses,
           [&](Builder& b, const std::vector<Value>& sums) {
             b.store(result,
                     sums[0] / (reduction == mean ? static_cast<double>(input.numel()) : 1));
           });
}

void squared_error(Site& site) {
  reduce(site, site.integer(2), [](Value x, Value target) { return (x - target) * (x - target); });
}

// ATen rounds the factor and each step to the gradient's type. In fp16 the factor of a long mean
// loses most of its digits.
void squared_error_backward(Site& site) {
  const auto count = static_cast<double>(site.tensor(1).numel());
  const DType type = site.result().dtype;
  Builder& b = site.add_loop(site.result());
  const Value error = (b.load(site.tensor(1)) - b.load(site.tensor(2))).to(type);
  const Value factor = error.like(site.integer(3) == mean ? 2 / count : 2).to(type);
  b.store(site.result(), (error * factor).to(type) * b.load(site.tensor(0)));
}

// Some of ATen's kernels for Huber's loss round a positive number to the result's 16 bits, and some
// do not. The call stays ATen's where that matters.
double unaffected_by_rounding(const Site& site, double number) {
  const DType type = site.result().dtype;
  int exponent = 0;
  const double digits = std::ldexp(std::frexp(number, &exponent), type == DType::f16 ? 11 : 8);
  need(number > 0 && (!loops::is_half(type) || digits == std::floor(digits)) &&
       (type != DType::f16 || (number >= 0x1p-14 && number < 0x1p16)));
  return number;
}

// Squared up to a limit, and straight from there. Smooth L1 is Huber's loss over that limit.
Rule huber(bool divides) {
  return [=](Site& site) {
    const double limit = unaffected_by_rounding(site, site.number(3));
    reduce(site, site.integer(2), [&](Value x, Value target) {
      const Value error = apply(Op::abs, {x - target});
      const Value squared = error * error * 0.5;
      const Value straight = error + -0.5 * limit;
      return where(above(error.like(limit), error), divides ? squared / limit : squared,
                   divides ? straight : straight * limit);
    });
  };
}

Rule huber_backward(bool divides) {
  return [=](Site& site) {
    const double limit = unaffected_by_rounding(site, site.number(4));
    const double count = site.integer(3) == mean ? static_cast<double>(site.tensor(1).numel()) : 1;
    const double factor = unaffected_by_rounding(site, 1 / count) / (divides ? limit : 1);
    Builder& b = site.add_loop(site.result());
    const Value error = b.load(site.tensor(1)) - b.load(site.tensor(2));
    const Value slope =
        apply(Op::minimum, {apply(Op::maximum, {error, error.like(-limit)}), error.like(limit)});
    b.store(site.result(), slope * factor * b.load(site.tensor(0)));
  };
}

void binary_cross_entropy(Site& site) {
  need(!site.given(2) && !site.given(3));
  reduce(site, site.integer(4), [](Value x, Value target) {
    return (1 - target.to(loops::widened(x.type()))) * x - log_sigmoid(x);
  });
}

Value counts(Value label, double ignored) {
  return apply(Op::ne, {label, label.like(ignored)});
}

// The count of labels has a loop of its own. The gradient then waits for no sum over the rows, and
// joins the softmax's loop.
void class_loss(Site& site) {
  const View& input = site.tensor(0);
  const View& labels = site.tensor(1);
  const int64_t reduction = site.integer(3);
  const double ignored = site.number(4);
  need(input.sizes.size() >= 2 && !site.given(2));
  const std::vector<bool> all(labels.sizes.size(), true);
  const DType wide = loops::widened(input.dtype);
  const View losses = reduction == none ? site.result(0) : site.temporary(wide, labels.sizes);
  const auto counted = [&](Builder& b) { return counts(b.load(labels), ignored).to(wide); };
  if (reduction == none) {
    fill(site, site.result(1), 0);
  } else {
    sum_over(
        site, labels, all, [&](Builder& b) { return std::vector{counted(b)}; },
        [&](Builder& b, const std::vector<Value>& sums) { b.store(site.result(1), sums[0]); });
  }

  Builder& rows = site.add_loop(input, only(input, 1));
  const Value label = rows.load(unsqueezed(labels, 1));
  rows.require(apply(Op::logical_or,
                     {rows.is_column(label), apply(Op::logical_not, {counts(label, ignored)})}));
  const Value loss = -pick(rows.load(input), label);
  rows.store(unsqueezed(losses, 1), where(counts(label, ignored), loss, loss.like(0)));
  if (reduction == none) return;

  sum_over(
      site, labels, all, [&](Builder& b) { return std::vector{b.load(losses), counted(b)}; },
      [&](Builder& b, const std::vector<Value>& sums) {
        b.store(site.result(0), reduction == mean ? sums[0] / sums[1] : sums[0]);
      });
}

void class_loss_backward(Site& site) {
  const View& result = site.result();
  need(result.sizes.size() >= 2 && !site.given(3));
  Builder& b = site.add_loop(result, only(result, 1));
  const View& above = site.tensor(0);
  const Value label = b.load(unsqueezed(site.tensor(2), 1));
  Value share = -b.load(above.sizes.empty() ? above : unsqueezed(above, 1));
  if (site.integer(4) == mean) share = share / b.load(site.tensor(6));
  share = where(counts(label, site.number(5)), share, share.like(0));
  b.store(result, where(apply(Op::eq, {b.column(), label}), share, share.like(0)));
}

const RegisterRules loss_table({
    {"mse_loss", squared_error},
    {"mse_loss_backward", squared_error_backward},
    {"huber_loss", huber(false)},
    {"huber_loss_backward", huber_backward(false)},
    {"smooth_l1_loss", huber(true)},
    {"smooth_l1_loss_backward", huber_backward(true)},
    {"binary_cross_entropy_with_logits", binary_cross_entropy},
    {"nll_loss_forward", class_loss},
    {"nll_loss_backward", class_loss_backward},
    {"nll_loss2d_forward", class_loss},
    {"nll_loss2d_backward", class_loss_backward},
});

}  // namespace
}  // namespace stepgraph::lower
