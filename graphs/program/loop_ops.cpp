#include "stepgraph/graphs/program/loop_ops.h"

#include <algorithm>
#include <array>

namespace stepgraph::loops {
namespace {

// In the order of Op. Products are not contracted into sums, so a fused chain rounds as eager does.
constexpr auto table = std::to_array<OpInfo>({
    {Op::constant, "constant"},
    {Op::column, "column"},
    {Op::load, "load"},
    {Op::gather, "gather"},
    {Op::bernoulli, "bernoulli"},
    {Op::factor, "factor"},
    {Op::windows, "windows"},
    {Op::matmul, "matmul"},
    {Op::tf32_matmul, "tf32_matmul"},
    {Op::low_rank, "low_rank"},
    {Op::cast, "cast"},
    {Op::neg, "neg", "-{0}", "neg"},
    {Op::abs, "abs", "abs({0})", "abs"},
    {Op::exp, "exp", "exp({0})", "exp"},
    {Op::expm1, "expm1", "expm1({0})", "expm1"},
    {Op::log, "log", "log({0})", "log"},
    {Op::log1p, "log1p", "log1p({0})", "log1p"},
    {Op::sqrt, "sqrt", "sqrt({0})", "sqrt"},
    {Op::rsqrt, "rsqrt", "rsqrt({0})", "rsqrt"},
    {Op::tanh, "tanh", "tanh({0})", "tanh"},
    {Op::erf, "erf", "erf({0})", "erf"},
    {Op::sin, "sin", "sin({0})", "sin"},
    {Op::cos, "cos", "cos({0})", "cos"},
    {Op::floor, "floor", "floor({0})", "floor"},
    {Op::logistic, "logistic", "logistic({0})", "sigmoid"},
    {Op::fast_exp, "fast_exp", "fast_exp({0})", "exp"},
    {Op::logical_not, "not", "!{0}", "logical_not"},
    {Op::add, "add", "{0} + {1}", "add.Tensor"},
    {Op::sub, "sub", "{0} - {1}", "sub.Tensor"},
    {Op::mul, "mul", "product({0}, {1})", "mul.Tensor"},
    {Op::div, "div", "{0} / {1}", "div.Tensor"},
    {Op::pow, "pow", "pow({0}, {1})", "pow.Tensor_Tensor"},
    {Op::maximum, "maximum", "larger({0}, {1})", "maximum"},
    {Op::minimum, "minimum", "smaller({0}, {1})", "minimum"},
    {Op::eq, "eq", "{0} == {1}", "eq.Tensor"},
    {Op::ne, "ne", "{0} != {1}", "ne.Tensor"},
    {Op::lt, "lt", "{0} < {1}", "lt.Tensor"},
    {Op::le, "le", "{0} <= {1}", "le.Tensor"},
    {Op::logical_and, "and", "{0} && {1}", "logical_and"},
    {Op::logical_or, "or", "{0} || {1}", "logical_or"},
    {Op::where, "where", "{0} ? {1} : {2}", "where.self"},
    {Op::add_product, "add_product", "{0} + {1} * {2}", "addcmul"},
    {Op::row_sum, "row_sum"},
    {Op::row_max, "row_max"},
    {Op::pick, "pick"},
    {Op::store, "store"},
    {Op::column_sum, "column_sum"},
    {Op::scatter_add, "scatter_add"},
    {Op::atomic_max, "atomic_max"},
    {Op::hold, "hold"},
    {Op::require, "require"},
});

static_assert(std::ranges::is_sorted(table, {}, &OpInfo::op) &&
              table.size() == static_cast<size_t>(Op::require) + 1);

}  // namespace

const OpInfo& info(Op op) {
  return table.at(static_cast<size_t>(op));
}

std::optional<Op> op_named(std::string_view name) {
  const auto* row = std::ranges::find(table, name, &OpInfo::name);
  return row == table.end() ? std::nullopt : std::optional(row->op);
}

bool is_floating(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f64 || is_half(dtype);
}

bool is_half(DType dtype) {
  return dtype == DType::bf16 || dtype == DType::f16;
}

bool is_supported(DType dtype) {
  return is_floating(dtype) || dtype == DType::boolean || dtype <= DType::i64;
}

DType widened(DType dtype) {
  if (dtype == DType::f64 || dtype == DType::boolean) return dtype;
  return is_floating(dtype) || is_fp8(dtype) ? DType::f32 : DType::i64;
}

}  // namespace stepgraph::loops
