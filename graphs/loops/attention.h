#pragma once

#include <string>
#include <vector>

#include "stepgraph/graphs/loops/kernel.h"

namespace stepgraph::loops {

/// A call of own_calls::Attention.
struct AttentionCall {
  /// Forward has the first five. `logs` is the logarithm of each query's total.
  enum : uint8_t { query, key, value, output, logs, of_output, of_query, of_key, of_value };

  static AttentionCall of(const Node& node);

  std::vector<View> tensors;  ///< those that it reads, and then those that it writes
  bool is_causal = false;
  double scale = 1;
  int blocks_each_head = 1;
  bool in_warpgroups = false;  ///< which only Hopper has
  int streaming_teams = 0;     ///< of a block. With any it is streamed, and those two do not count.

  bool is_backward() const { return tensors.size() > of_output; }
  bool is_streamed() const { return streaming_teams > 0; }
  /// Whether the kernels can take these sizes and layouts.
  bool is_supported() const;
  /// To be launched in turn. Their operands are the tensors.
  std::vector<LoopKernel> kernels() const;

  /// The part of a kernel's `Plan` that says what the call is.
  std::string plan() const;
  std::string kernel_name(std::string_view what) const;
};

}  // namespace stepgraph::loops
