#include "stepgraph/graphs/lower/formula.h"

namespace stepgraph::lower {

void write(Site& site, DType common, const Formula& formula) {
  need(loops::is_supported(common));
  Builder builder(site.result());
  builder.store(site.result(), formula(Operands(site, builder, common)));
  site.emit(builder);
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
