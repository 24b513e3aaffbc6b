#include "stepgraph/graphs/loops/call_sources.h"

#include "stepgraph/graphs/loops/attention.h"
#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/loops/convolution.h"
#include "stepgraph/graphs/loops/max_pool.h"
#include "stepgraph/graphs/loops/quantize.h"
#include "stepgraph/graphs/loops/sort.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph::loops {

std::vector<KernelSource> sources_of(const Node& node) {
  if (node.op == loops_op) return {generate(loops_of(node)).source};
  if (node.op == own_calls::Attention::op)
    return mapped(AttentionCall::of(node).kernels(), &LoopKernel::source);
  if (node.op == own_calls::Quantize::op) return {QuantizeCall::of(node).kernel().source};
  if (node.op == own_calls::MaxPool::op) return {MaxPoolCall::of(node).kernel().source};
  if (node.op == own_calls::Sort::op)
    return mapped(SortCall::of(node).kernels(), &LoopKernel::source);
  if (node.op != own_calls::Convolution::op) return {};
  return mapped(kernels_of(ConvolutionCall::of(node)).kernels, &LoopKernel::source);
}

}  // namespace stepgraph::loops
