// Rules that compute each element of a result from the same element of the arguments.
#pragma once

#include <functional>

#include "stepgraph/graphs/lower/rules.h"

namespace stepgraph::lower {

/// An element-wise call's arguments, in the type that ATen would compute them in.
class Operands {
 public:
  Operands(const Site& site, Builder& builder, DType common)
      : site_(site), builder_(builder), common_(common) {}

  /// A tensor is rounded to the common type first. A number keeps the wide type's digits.
  Value operator[](size_t argument) const;
  /// For the kernels that round a number to the common type too.
  Value rounded(size_t argument) const { return (*this)[argument].to(common_); }
  bool is_number(size_t argument) const;
  /// Without any conversion.
  Value raw(size_t argument) const { return builder_.load(site_.tensor(argument)); }
  const Site& site() const { return site_; }
  DType common() const { return common_; }

 private:
  const Site& site_;
  Builder& builder_;
  DType common_;
};

/// The type that ATen's promotion gives the first `count` arguments. It declines where a number or
/// a tensor without dimensions would raise the kind of the others.
DType promoted_type(const Site& site, size_t count);

using Formula = std::function<Value(const Operands&)>;

enum class Types : uint8_t { any, floating, boolean };

void write(Site& site, DType common, const Formula& formula);

/// A new result has the common type. A call in place promotes its first `promoted` arguments.
Rule rule(Types types, const Formula& formula, size_t promoted = 1);
Rule real(const Formula& formula, size_t promoted = 1);
Rule unary(Op op, Types types = Types::floating);

}  // namespace stepgraph::lower
