#include "stepgraph/graphs/program/dtype.h"

#include <algorithm>
#include <array>

namespace stepgraph {
namespace {

struct Row {
  DType dtype;
  std::string_view name;
  int64_t size;
};

constexpr std::array<Row, 17> rows{{
    {DType::f32, "f32", 4},
    {DType::bf16, "bf16", 2},
    {DType::i64, "i64", 8},
    {DType::f16, "f16", 2},
    {DType::f64, "f64", 8},
    {DType::boolean, "bool", 1},
    {DType::u8, "u8", 1},
    {DType::i8, "i8", 1},
    {DType::i16, "i16", 2},
    {DType::i32, "i32", 4},
    {DType::c64, "c64", 8},
    {DType::c128, "c128", 16},
    {DType::f8e5m2, "f8e5m2", 1},
    {DType::f8e4m3, "f8e4m3", 1},
    {DType::u16, "u16", 2},
    {DType::u32, "u32", 4},
    {DType::u64, "u64", 8},
}};

}  // namespace

std::string_view name_of(DType dtype) {
  return std::ranges::find(rows, dtype, &Row::dtype)->name;
}

int64_t size_of(DType dtype) {
  return std::ranges::find(rows, dtype, &Row::dtype)->size;
}

std::optional<DType> dtype_named(std::string_view name) {
  const auto* row = std::ranges::find(rows, name, &Row::name);
  return row == rows.end() ? std::nullopt : std::optional(row->dtype);
}

std::optional<DType> dtype_numbered(int number) {
  const auto* row =
      std::ranges::find(rows, number, [](const Row& one) { return static_cast<int>(one.dtype); });
  return row == rows.end() ? std::nullopt : std::optional(row->dtype);
}

}  // namespace stepgraph
