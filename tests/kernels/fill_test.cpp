#include "stepgraph/kernels/fill.h"

#include <array>

#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

TEST(GpuMemsets, BecomeKernelsThatKeepTheirOrderAndTheirBytes) {
  REQUIRE_GPU();
  constexpr size_t bytes = 1000;
  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, bytes), "allocating");
  const Handle<void*, cudaFree> owner(memory);
  const CudaStream stream = make_stream();
  std::array<char, bytes> expected{};
  check_cuda(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal), "capturing");
  for (const size_t edge : {0, 3, 400}) {
    std::fill(expected.begin() + edge, expected.end() - edge, static_cast<char>(edge + 1));
    check_cuda(cudaMemsetAsync(static_cast<char*>(memory) + edge, static_cast<int>(edge + 1),
                               bytes - 2 * edge, stream.get()),
               "filling");
  }
  cudaGraph_t raw = nullptr;
  check_cuda(cudaStreamEndCapture(stream.get(), &raw), "capturing");
  const CudaGraph graph(raw);

  replace_memsets(raw);
  std::array<cudaGraphNode_t, 4> nodes{};
  size_t count = nodes.size();
  check_cuda(cudaGraphGetNodes(raw, nodes.data(), &count), "listing");
  ASSERT_EQ(count, 3);
  for (size_t i = 0; i < count; ++i) {
    cudaGraphNodeType type{};
    check_cuda(cudaGraphNodeGetType(nodes.at(i), &type), "listing");
    EXPECT_EQ(type, cudaGraphNodeTypeKernel);
  }
  cudaGraphExec_t executable = nullptr;
  check_cuda(cudaGraphInstantiate(&executable, raw), "instantiating");
  const CudaGraphExec owned(executable);
  check_cuda(cudaGraphLaunch(executable, stream.get()), "launching");
  check_cuda(cudaStreamSynchronize(stream.get()), "running");
  std::array<char, bytes> actual{};
  check_cuda(cudaMemcpy(actual.data(), memory, bytes, cudaMemcpyDeviceToHost), "reading");
  EXPECT_EQ(actual, expected);
}

}  // namespace
}  // namespace stepgraph
