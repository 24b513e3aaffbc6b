#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <cuda_runtime_api.h>

#include "stepgraph/kernels/compiler.h"
#include "stepgraph/kernels/device/gates.cuh"
#include "stepgraph/kernels/device/update_rules.cuh"
#include "stepgraph/kernels/element.h"

namespace stepgraph {

/// An optimizer's arithmetic, as CUDA statements that compute in the type `T`.
struct RuleSource {
  int kept = 0;         ///< moments
  std::string advance;  ///< sets `c` from `settings` and `count`
  std::string update;   ///< changes `weight[0]` and `moments`, given `c` and `gradient`
};

/// Counts one more update of each parameter, and works out its coefficients.
void launch_advance(const std::vector<device::AdvanceItem>& items, const RuleSource& rule,
                    const float* skip, cudaStream_t stream);

/// `factor`, if given, multiplies the gradients first. `gates`, if given, may call it all off.
void launch_update(const std::vector<device::UpdateItem>& items, Element element,
                   const RuleSource& rule, const double* factor, const device::Gates* gates,
                   cudaStream_t stream);

/// It sets each item's `block_rows`.
void launch_update_rows(std::vector<device::RowsItem> items, const RuleSource& rule,
                        device::RowWork work, cudaStream_t stream);

/// How many partial sums a tensor of `count` elements gives.
int partial_sums(int64_t count);
void launch_sum_squares(const std::vector<device::TensorItem>& items, Element element,
                        cudaStream_t stream);
void launch_finish_norm(const double* sums, int64_t count, const double* limit, float* norm,
                        double* factor, cudaStream_t stream);
void launch_scale(const std::vector<device::TensorItem>& items, Element element,
                  const double* factor, cudaStream_t stream);

/// Every kernel that the functions above can launch with this rule and a table of this size.
std::vector<KernelSource> optimizer_kernels(const RuleSource& rule, int capacity);

}  // namespace stepgraph
