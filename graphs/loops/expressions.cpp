#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/graphs/loops/source.h"

namespace stepgraph::loops {

std::string_view cuda_type(DType dtype) {
  static const std::map<DType, std::string_view> names{
      {DType::f32, "float"},      {DType::f64, "double"},   {DType::bf16, "BFloat16"},
      {DType::f16, "Half"},       {DType::boolean, "bool"}, {DType::u8, "unsigned char"},
      {DType::i8, "signed char"}, {DType::i16, "short"},    {DType::i32, "int"},
      {DType::i64, "long long"},  {DType::f8e4m3, "char"},  {DType::f8e5m2, "char"},
  };
  return names.at(dtype);
}

std::string literal(double number, DType type) {
  switch (widened(type)) {
    case DType::f32:
      return fmt::format("__uint_as_float({:#x}U)",
                         std::bit_cast<uint32_t>(static_cast<float>(number)));
    case DType::f64:
      return fmt::format("__longlong_as_double({:#x}ULL)", std::bit_cast<uint64_t>(number));
    case DType::boolean:
      return number != 0 ? "true" : "false";
    default:
      return fmt::format("{}LL", static_cast<int64_t>(number));
  }
}

std::string offset_of(const View& view, std::string_view count) {
  std::string text;
  int64_t inner = 1;
  for (size_t i = view.sizes.size(); i-- > 0; inner *= view.sizes[i]) {
    if (view.strides[i] == 0) continue;
    text += fmt::format("{}({})", text.empty() ? "" : " + ", count);
    if (inner > 1) text += fmt::format(" / {}", inner);
    if (i > 0) text += fmt::format(" % {}", view.sizes[i]);
    if (view.strides[i] > 1) text += fmt::format(" * {}", view.strides[i]);
  }
  return text.empty() ? "0" : text;
}

std::string arithmetic(const Instruction& value) {
  if (value.op == Op::constant) return literal(value.number, value.type);
  std::array<std::string, 3> names;
  for (size_t i = 0; i < value.arguments.size(); ++i) {
    names.at(i) = fmt::format("v{}", value.arguments[i]);
  }
  if (value.op == Op::cast) return fmt::format("convert<{}>({})", cuda_type(value.type), names[0]);
  return fmt::format(fmt::runtime(info(value.op).cuda), names[0], names[1], names[2]);
}

bool may_approximate(const Loop& loop, const Instruction& value) {
  if (value.type != DType::f32 || (value.op != Op::div && value.op != Op::sqrt)) return false;
  std::vector<bool> inexact;
  for (const Instruction& each : loop.values) {
    const bool starts =
        value.op == Op::div ? each.op == Op::exp || each.op == Op::sqrt : is_matmul(each.op);
    inexact.push_back(
        starts || std::ranges::any_of(each.arguments, [&](int i) -> bool { return inexact[i]; }));
  }
  return inexact[value.arguments.back()];
}

std::string approximation(const Instruction& value) {
  return fmt::format("{}(v{})", value.op == Op::div ? "quotient" : "root",
                     fmt::join(value.arguments, ", v"));
}

}  // namespace stepgraph::loops
