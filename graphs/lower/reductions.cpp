// Sums, means, softmaxes, and the matrix products that are no more than a sum.
#include <algorithm>

#include "stepgraph/graphs/lower/rules.h"

namespace stepgraph::lower {
namespace {

Rule summed(bool lists_dimensions, bool averages) {
  return [=](Site& site) {
    const View& input = site.tensor(0);
    const View& result = site.result();
    need(loops::is_floating(result.dtype) && !input.sizes.empty());
    const std::vector<int64_t> listed =
        lists_dimensions && site.given(1) ? site.integers(1) : std::vector<int64_t>();
    std::vector<bool> marked(input.sizes.size(), listed.empty());
    for (const int64_t given : listed) marked[dimension(given, marked.size())] = true;
    const View totals = spread(result, input.sizes, marked);
    const double count = static_cast<double>(input.numel()) / static_cast<double>(result.numel());
    sum_over(
        site, input, marked,
        [&](Builder& b) { return std::vector{b.load(input).to(result.dtype)}; },
        [&](Builder& b, const std::vector<Value>& sums) {
          b.store(totals, sums[0] / (averages ? count : 1));
        });
  };
}

// `formula` gets the first tensors, with a row along the dimension in the argument after them.
Rule along_a_dimension(size_t tensors, const std::function<Value(Value, Value)>& formula) {
  return [=](Site& site) {
    const View& result = site.result();
    std::vector<bool> marked(result.sizes.size());
    marked[dimension(site.integer(tensors), marked.size())] = true;
    Builder builder(result, marked);
    builder.store(result,
                  formula(builder.load(site.tensor(0)), builder.load(site.tensor(tensors - 1))));
    site.emit(builder);
  };
}

Value exp(Value x) {
  return apply(Op::exp, {x});
}

Value softmax(Value x, Value /*the same*/) {
  const Value weight = exp(x - row_max(x));
  return weight / row_sum(weight);
}

Value log_softmax(Value x, Value /*the same*/) {
  const Value lowered = x - row_max(x);
  return lowered - apply(Op::log, {row_sum(exp(lowered))});
}

Value softmax_backward(Value gradient, Value y) {
  return y * (gradient - row_sum(gradient * y));
}

Value log_softmax_backward(Value gradient, Value y) {
  return apply(Op::add_product, {gradient, exp(y), -row_sum(gradient)});
}

// With a size of 1, a tensor core has nothing to do, and a loop can take in its neighbours.
Rule thin_product(bool biased) {
  return [=](Site& site) {
    need(!biased || (site.number(3) == 1 && site.number(4) == 1));
    const View& left = site.tensor(biased ? 1 : 0);
    const View& right = site.tensor(biased ? 2 : 1);
    const View& result = site.result();
    need(site.returns(0) && loops::is_floating(result.dtype) && left.numel() > 0);
    const auto store = [&](Builder& b, Value product) {
      b.store(result, biased ? product + b.load(site.tensor(0)) : product);
    };
    if (left.sizes[1] == 1) {
      Builder builder(result);
      store(builder, builder.load(left) * builder.load(right));
      site.emit(builder);
      return;
    }
    need(std::ranges::min(result.sizes) == 1);
    // The matrix's own shape is the loop's, and the vector lies along its summed dimension.
    const bool by_rows = result.sizes[1] == 1;
    const View& matrix = by_rows ? left : right;
    const View vector = permuted(by_rows ? right : left, {1, 0});
    sum_over(
        site, matrix, {!by_rows, by_rows},
        [&](Builder& b) { return std::vector{b.load(matrix) * b.load(vector)}; },
        [&](Builder& b, const std::vector<Value>& sums) { store(b, sums[0]); });
  };
}

}  // namespace

Rules reduction_rules() {
  return {
      {"sum", summed(false, false)},
      {"sum.dim_IntList", summed(true, false)},
      {"mean", summed(false, true)},
      {"mean.dim", summed(true, true)},
      {"_softmax", along_a_dimension(1, softmax)},
      {"_log_softmax", along_a_dimension(1, log_softmax)},
      {"_softmax_backward_data", along_a_dimension(2, softmax_backward)},
      {"_log_softmax_backward_data", along_a_dimension(2, log_softmax_backward)},
      {"mm", thin_product(false)},
      {"addmm", thin_product(true)},
  };
}

}  // namespace stepgraph::lower
