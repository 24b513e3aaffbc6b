// What `verify` holds a replay against.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "stepgraph/executor/common/distance.h"
#include "stepgraph/trainer/job/verify.h"

namespace stepgraph::reference {

using Tensors = std::vector<NamedTensor>;

void copy_values(const Tensors& to, const Tensors& from);

/// Tensors that are named after the job's own, and look like those or like them unsharded.
Tensors wholes_of(Job& job, Tensors shards);
Tensors shards_of(Job& job, Tensors wholes);

/// What a step has computed before its update.
struct Results {
  Tensors output;
  Tensors gradients;  ///< the last layer's first, as backward makes them
  Tensors buffers;    ///< the floating-point ones
  Tensors counts;     ///< the other buffers
};

Results results_of(const Model& model, const at::Tensor& output);
/// With the gradients unscaled.
Results results_of(Job& job, const at::Tensor& output);

double norm_of(const Tensors& tensors);

/// A job's model in float64, without dropout.
class Float64Copy {
 public:
  explicit Float64Copy(Job& job);

  /// What `job.compute` would give for a step's batches, from the job's present state, which it
  /// leaves alone.
  Results compute(const std::vector<Inputs>& step);

 private:
  at::Tensor compute_batch(const Inputs& inputs);

  Job& job_;
  Model model_;
};

/// Clips and updates with libtorch's own functions, from these gradients, unless a guard would not.
void stock_update(Job& job, const Tensors& gradients);

/// The optimizer's state, by libtorch's name for each kind of moment.
std::map<std::string, Tensors> moments_of(Job& job);
/// Its count of updates for each parameter, where it keeps one.
Tensors update_counts_of(Job& job);

}  // namespace stepgraph::reference
