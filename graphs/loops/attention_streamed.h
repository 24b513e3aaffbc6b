// The launches of kernels/device/attention_streamed.cuh.
#pragma once

#include "stepgraph/graphs/loops/attention.h"
#include "stepgraph/kernels/tensor_map.h"

namespace stepgraph::loops {

/// The last one has a block for each task, and needs no more than one for each multiprocessor.
std::vector<LoopKernel> streamed_kernels(const AttentionCall& call);

/// What they need as one more operand.
int64_t scratch_bytes(const AttentionCall& call);

/// The tensors whose maps are their second parameter.
inline constexpr std::array streamed_tensors{AttentionCall::query, AttentionCall::key,
                                             AttentionCall::value, AttentionCall::of_output};

TensorBoxes boxes_of_heads(const View& tensor);

}  // namespace stepgraph::loops
