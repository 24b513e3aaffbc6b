#include "stepgraph/graphs/lower/formula.h"

#include <algorithm>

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
  return builder_.constant(site_.number(argument), loops::widened(common_));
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

void write(Site& site, DType common, const Formula& formula) {
  need(loops::is_supported(common));
  Builder& builder = site.add_loop(site.result());
  builder.store(site.result(), formula(Operands(site, builder, common)));
}

Rule rule(Types types, const Formula& formula, size_t promoted) {
  return [=](Site& site) {
    const DType common = site.returns(0) ? site.result().dtype : promoted_type(site, promoted);
    need(types != Types::floating || loops::is_floating(common));
    need(types != Types::boolean || common == DType::boolean);
    write(site, common, formula);
  };
}

Rule real(const Formula& formula, size_t promoted) {
  return rule(Types::floating, formula, promoted);
}

Rule unary(Op op, Types types) {
  return rule(types, [=](const Operands& x) { return apply(op, {x[0]}); });
}

}  // namespace stepgraph::lower
