// Rules that compute each element of a result from the same element of the arguments.
#pragma once

#include <functional>

#include "stepgraph/graphs/lower/operands.h"

namespace stepgraph::lower {

using Formula = std::function<Value(const Operands&)>;

enum class Types : uint8_t { any, floating, boolean };

void write(Site& site, DType common, const Formula& formula);

/// A new result has the common type. A call in place promotes its first `promoted` arguments.
Rule rule(Types types, const Formula& formula, size_t promoted = 1);
Rule real(const Formula& formula, size_t promoted = 1);
Rule unary(Op op, Types types = Types::floating);

}  // namespace stepgraph::lower
