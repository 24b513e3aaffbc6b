#include <algorithm>

#include "stepgraph/graphs/lower/formula.h"

namespace stepgraph::lower {
namespace {

int kind_of(DType type) {
  if (type == DType::boolean) return 0;
  return loops::is_floating(type) ? 2 : 1;
}

DType promote(DType a, DType b) {
  if (kind_of(a) != kind_of(b)) return kind_of(a) > kind_of(b) ? a : b;
  if (a == b) return a;
  return a == DType::f64 || b == DType::f64 ? DType::f64 : loops::widened(a);
}

int kind_of_number(const Argument& number) {
  if (const auto* scalar = number.get<HostScalar>()) return kind_of(scalar->dtype);
  if (number.get<double>() != nullptr) return 2;
  return number.get<int64_t>() != nullptr ? 1 : 0;
}

}  // namespace

bool Operands::is_number(size_t argument) const {
  return site_.node().arguments[argument].get<View>() == nullptr;
}

Value Operands::operator[](size_t argument) const {
  if (!is_number(argument)) return raw(argument).to(common_);
  const DType type = loops::widened(common_);
  return builder_.constant(site_.number(argument), type);
}

DType promoted_type(const Site& site, size_t count) {
  std::optional<DType> shaped;
  std::optional<DType> single;
  int kind = 0;
  for (size_t i = 0; i < count; ++i) {
    const Argument& argument = site.node().arguments[i];
    const auto* view = argument.get<View>();
    const auto* scalar = argument.get<HostScalar>();
    kind = std::max(kind, view != nullptr ? kind_of(view->dtype) : kind_of_number(argument));
    if (view == nullptr && (scalar == nullptr || scalar->wrapped)) continue;
    const DType type = view != nullptr ? view->dtype : scalar->dtype;
    need(loops::is_supported(type));
    std::optional<DType>& known = view != nullptr && !view->sizes.empty() ? shaped : single;
    known = promote(known.value_or(type), type);
  }
  need((shaped || single) && kind_of(shaped ? *shaped : *single) == kind);
  return shaped ? *shaped : *single;
}

}  // namespace stepgraph::lower
