// What the optimizers' kernels take. The host and the device both include this file.
#pragma once

#include "table.cuh"

namespace stepgraph::device {

inline constexpr int most_moments = 3;

/// A parameter group's hyperparameters, as they lie on the device. Switches are 0 or 1.
struct Settings {
  /// Places in `at`. From `own` on they are each optimizer's.
  enum : unsigned char { rate, weight_decay, decoupled, maximize, own, count = 9 };
  double at[count];

#ifndef __CUDACC_RTC__
  bool operator==(const Settings&) const = default;
#endif
};

/// What one update of one parameter multiplies by.
template <typename T>
struct Coefficients {
  enum : unsigned char {
    sign,    // of the gradient; 0 skips the update
    shrink,  // of the weight
    l2,      // the weight's share of the gradient
    rate,
    own,
    count = 11,
  };
  T at[count];

  template <typename U>
  STEPGRAPH_SHARED Coefficients<U> as() const {
    Coefficients<U> converted{};
    for (int i = 0; i < count; ++i) converted.at[i] = static_cast<U>(at[i]);
    return converted;
  }
};

/// What gradients of this norm are multiplied by. A norm that is no number gives none.
STEPGRAPH_SHARED double clip_factor_for(double norm, double limit) {
  const double factor = limit / (norm + 1e-6);
  return factor > 1 ? 1 : factor;
}

struct AdvanceItem {
  long long* count;
  const Settings* settings;
  Coefficients<double>* coefficients;
};

/// Of a float32 weight's gradient, or of its copy.
enum class Narrow : unsigned char { no, bf16, f16 };

struct UpdateItem {
  void* weights;
  const void* gradients;
  void* moments[most_moments];
  long long count;
  const Coefficients<double>* coefficients;
  void* copy;  // gets the new weights, if `narrow_copy` says in what type
  Narrow narrow_gradients;
  Narrow narrow_copy;
};

/// A float32 table whose rows are whole quads.
struct RowsItem {
  float* weights;
  float* gradients;
  float* moments[most_moments];
  long long count;
  const Coefficients<double>* coefficients;
  const float* marks;  // one for each row
  int columns;
  int block_rows;  // at most a block's threads
};

enum class RowWork : int {
  update_unmarked,  // with a gradient of 0
  zero_marked,      // their gradient
  update_marked,
};

inline constexpr long long squares_each_block = 32 * block_threads;

struct TensorItem {
  void* elements;
  long long count;
  double* sums;  // one for each of the item's blocks
};

}  // namespace stepgraph::device
