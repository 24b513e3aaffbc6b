#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>

#include "stepgraph/support/cuda.h"

namespace stepgraph {

/// The stream on which this thread warms up and records. It is never destroyed, since autograd
/// nodes that a step keeps remember it.
c10::cuda::CUDAStream compile_stream(c10::DeviceIndex gpu);

/// Torch gives each stream that calls cuBLAS a workspace, and keeps it for good. This frees it.
/// The memory goes back when the result does.
std::vector<std::shared_ptr<void>> drop_cublas_workspaces(cudaStream_t stream);
/// Likewise for the default stream, but this thread's are freed at once.
std::vector<std::shared_ptr<void>> drop_default_cublas_workspaces();

/// A private pool of torch's allocator. What is freed there is handed to nobody outside.
class GraphPool {
 public:
  explicit GraphPool(c10::DeviceIndex gpu);
  ~GraphPool();
  GraphPool(const GraphPool&) = delete;
  GraphPool& operator=(const GraphPool&) = delete;

 private:
  friend class StreamCapture;

  c10::DeviceIndex gpu_;
  c10::MempoolId_t id_;
  int captures_ = 0;
  std::vector<std::shared_ptr<void>> holders_;  // torch's graphs, where those count its users
};

/// Two int64 for each generator: its seed, and the step's first offset.
at::Tensor generator_words(size_t generators, c10::Device gpu);

/// A thread-local stream capture, during which torch allocates from `pool`. Unless it is finished,
/// what it caught is thrown away.
///
/// Captured kernels that draw from one of the `generators` read its row of `words`. The generators'
/// own states are put aside meanwhile, so a failed capture cannot harm them.
class StreamCapture {
 public:
  StreamCapture(cudaStream_t stream, GraphPool& pool,
                const std::vector<at::Generator>& generators = {}, const at::Tensor& words = {});
  ~StreamCapture();
  StreamCapture(const StreamCapture&) = delete;
  StreamCapture& operator=(const StreamCapture&) = delete;

  /// Whether this thread is in one.
  static bool active();

  /// For each generator, where its next kernel draws, counted from the start of the step.
  std::vector<int64_t> offsets() const;
  void set_offset(size_t generator, int64_t offset);

  /// The nodes that the next work on `stream` would follow. None if it is not in a capture.
  std::span<const cudaGraphNode_t> last_nodes(cudaStream_t stream) const;
  /// The nodes that nothing follows yet. It takes time in proportion to the graph.
  std::vector<cudaGraphNode_t> leaves() const;
  CudaGraph finish();

 private:
  class CapturedGenerator;
  class TorchGraph;

  void begin();
  cudaError_t end(cudaGraph_t* graph);

  cudaStream_t stream_;
  GraphPool& pool_;
  std::vector<std::unique_ptr<CapturedGenerator>> generators_;
  std::shared_ptr<TorchGraph> torch_graph_;
  std::atomic<unsigned long long> id_ = 0;
  cudaGraph_t graph_ = nullptr;
  bool open_ = true;
};

}  // namespace stepgraph
