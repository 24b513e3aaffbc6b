#include "stepgraph/collectives/engine/lanes.h"

#include <cstring>
#include <vector>

#include <ATen/ATen.h>

#include "stepgraph/kernels/marks.h"

namespace stepgraph {
namespace {

CudaStream stream_like(cudaStream_t model) {
  int priority = 0;
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamGetPriority(model, &priority), "reading a stream's priority");
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority),
             "making a stream");
  return CudaStream(stream);
}

}  // namespace

Lanes::Lanes(const CommunicatorOptions& options)
    : ring_(make_pinned(sizeof(device::MarkRing))),
      abort_flag_(make_device_flag()),
      marks_written_(at::zeros({}, at::dtype(at::kLong).device(*options.device))),
      mark_(Kernel::load(marks_kernel("mark"))),
      own_(options.stream ? CudaStream() : make_stream(options.priority)),
      eager_(options.stream
                 ? c10::cuda::CUDAStream(*options.stream)
                 : c10::cuda::getStreamFromExternal(own_.get(), options.device->index())),
      captured_(stream_like(eager_)),
      marks_(make_stream(Priority::high)) {
  std::memset(ring_.get(), 0, sizeof(device::MarkRing));
  c10::cuda::getCurrentCUDAStream().synchronize();
}

c10::cuda::CUDAStream Lanes::captured() const {
  return c10::cuda::getStreamFromExternal(captured_.get(), eager_.device_index());
}

void Lanes::mark(cudaStream_t stream, bool capturing, int64_t tag) const {
  if (capturing) order_streams(stream, marks_.get());
  mark_.launch({.threads = 1}, capturing ? marks_.get() : stream, ring(), marks_written_.data_ptr(),
               tag);
  if (capturing) leave_dangling(marks_.get(), stream);
}

// CUDA counts a branch as joined even if the stream's dependencies are then set back.
void leave_dangling(cudaStream_t branch, cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count),
             "looking at a capture");
  std::vector before(nodes, nodes + count);
  const std::vector edges_before(edges, edges + (edges != nullptr ? count : 0));
  order_streams(branch, stream);
  check_cuda(cudaStreamUpdateCaptureDependencies(stream, before.data(), edges_before.data(), count,
                                                 cudaStreamSetCaptureDependencies),
             "capturing a collective");
}

std::shared_ptr<const std::atomic<bool>> end_of_graph(cudaStream_t stream) {
  using Flag = std::shared_ptr<std::atomic<bool>>;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "looking at a capture");
  // CUDA calls this on a thread where no CUDA call is allowed, so it frees nothing of note.
  const auto release = [](void* held) { **std::unique_ptr<Flag>(static_cast<Flag*>(held)) = true; };
  const Flag flag = std::make_shared<std::atomic<bool>>(false);
  cudaUserObject_t object = nullptr;
  check_cuda(
      cudaUserObjectCreate(&object, new Flag(flag), release, 1, cudaUserObjectNoDestructorSync),
      "following a graph's life");
  check_cuda(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
             "following a graph's life");
  return flag;
}

}  // namespace stepgraph
