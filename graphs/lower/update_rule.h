// An optimizer's arithmetic. It is written once, as templates. On numbers they are the CPU's
// update. On a loop's values they are what a pass folds into a matmul, and printed from such a loop
// they are the GPU's kernels.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <concepts>
#include <string>
#include <tuple>

#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/kernels/optimizer.h"

namespace stepgraph {

/// What a formula can use besides + - * /, on numbers and on a loop's values alike.
namespace formula {

using lower::Op;
using lower::Value;
using std::pow;
using std::sqrt;

template <std::floating_point T>
T like(T /*other*/, double number) {
  return static_cast<T>(number);
}
template <std::floating_point T>
bool equals(T a, double b) {
  return a == b;
}
template <std::floating_point T>
T where(bool condition, T chosen, T otherwise) {
  return condition ? chosen : otherwise;
}
template <std::floating_point T>
T add_product(T a, T b, T c) {
  return a + b * c;
}
template <std::floating_point T>
T maximum(T a, T b) {
  return a > b || std::isnan(a) ? a : b;
}

inline Value like(Value other, double number) {
  return other.like(number);
}
inline Value equals(Value a, double b) {
  return lower::apply(Op::eq, {a, a.like(b)});
}
inline Value maximum(Value a, Value b) {
  return lower::apply(Op::maximum, {a, b});
}
inline Value sqrt(Value a) {
  return lower::apply(Op::sqrt, {a});
}
inline Value pow(Value a, Value b) {
  return lower::apply(Op::pow, {a, b});
}

/// One element of each of an optimizer's moments. Those that it does not keep are null.
template <typename T>
using Moments = std::array<T*, device::most_moments>;

// What all optimizers share: `maximize`, the weight decay, and a step of `rate` × a direction.

template <typename Formula, typename T>
void advance(const T* settings, T count, T* c) {
  using S = device::Settings;
  using C = device::Coefficients<double>;
  const T zero = like(count, 0);
  const auto coupled = equals(settings[S::decoupled], 0);
  std::fill_n(c, C::count, zero);
  c[C::sign] = where(equals(settings[S::maximize], 0), like(count, 1), like(count, -1));
  c[C::shrink] = 1 - where(coupled, zero, settings[S::rate] * settings[S::weight_decay]);
  c[C::l2] = where(coupled, settings[S::weight_decay], zero);
  c[C::rate] = Formula::advance(settings + S::own, settings[S::rate], count, c + C::own);
}

template <typename Formula, typename T>
void update(unsigned kept, const T* c, const T* gradients, T* weights, T* const* moments,
            int64_t count) {
  using C = device::Coefficients<double>;
  Moments<T> first{};
  for (size_t m = 0; m < first.size(); ++m) {
    if ((kept >> m) % 2 != 0) first[m] = *moments++;
  }
  for (int64_t i = 0; i < count; ++i) {
    Moments<T> own = first;
    for (T*& moment : own) moment += moment != nullptr ? i : 0;
    const T plain = gradients[i] * c[C::sign];
    const T gradient = where(equals(c[C::l2], 0), plain, add_product(plain, c[C::l2], weights[i]));
    const T direction = Formula::direction(c + C::own, gradient, own);
    weights[i] = add_product(weights[i] * c[C::shrink], -c[C::rate], direction);
  }
}

}  // namespace formula

/// A formula, with the choice of the moments that it keeps.
class UpdateRule {
 public:
  /// `kept` has a bit for each of the formula's moments. executor/optim/kinds has the formulas.
  template <typename Formula>
  static void define(const std::string& name, unsigned kept) {
    add(name,
        UpdateRule(kept,
                   {formula::advance<Formula, double>, formula::advance<Formula, lower::Value>},
                   {formula::update<Formula, float>, formula::update<Formula, double>,
                    formula::update<Formula, lower::Value>}));
  }
  /// Throws CompileError if there is none.
  static const UpdateRule& named(std::string_view name);

  /// From a group's Settings, the Coefficients of the update with this `count`, from 1.
  template <typename T>
  void advance(const T* settings, T count, T* coefficients) const {
    std::get<Advance<T>>(advances_)(settings, count, coefficients);
  }
  /// Updates `count` weights, and as many elements of each moment that it keeps.
  template <typename T>
  void update(const T* coefficients, const T* gradients, T* weights, T* const* moments,
              int64_t count) const {
    std::get<Update<T>>(updates_)(kept_, coefficients, gradients, weights, moments, count);
  }
  const RuleSource& cuda() const { return cuda_; }

 private:
  template <typename T>
  using Advance = void (*)(const T*, T, T*);
  template <typename T>
  using Update = void (*)(unsigned, const T*, const T*, T*, T* const*, int64_t);
  using Advances = std::tuple<Advance<double>, Advance<lower::Value>>;
  using Updates = std::tuple<Update<float>, Update<double>, Update<lower::Value>>;

  UpdateRule(unsigned kept, Advances advances, Updates updates);
  static void add(const std::string& name, UpdateRule rule);

  unsigned kept_;
  Advances advances_;
  Updates updates_;
  RuleSource cuda_;
};

}  // namespace stepgraph
