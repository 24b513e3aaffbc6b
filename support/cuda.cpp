#include "stepgraph/support/cuda.h"

#include <algorithm>

#include <fmt/format.h>

#include "stepgraph/support/error.h"

namespace stepgraph {

void check_cuda(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or torch reports it again at its next launch
  const std::string message =
      fmt::format("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemoryError(message);
  throw CudaError(message);
}

int gpu_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  static_cast<void>(cudaGetLastError());
  return 0;
}

int current_gpu() {
  int gpu = 0;
  check_cuda(cudaGetDevice(&gpu), "finding the current device");
  return gpu;
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &status), "asking whether a stream is capturing");
  return status != cudaStreamCaptureStatusNone;
}

CudaStream make_stream(Priority priority) {
  int least = 0;
  int greatest = 0;  // the smaller number
  check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities");
  // CUDA's default is its lowest priority, so `normal` stands one above it to leave room for `low`.
  int level = std::max(least - 1, greatest);
  if (priority != Priority::normal) level = priority == Priority::low ? least : greatest;
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, level),
             "creating a stream");
  return CudaStream(stream);
}

CudaEvent make_event(bool timing) {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, timing ? cudaEventDefault : cudaEventDisableTiming),
             "creating an event");
  return CudaEvent(event);
}

PinnedMemory make_pinned(size_t bytes) {
  void* memory = nullptr;
  check_cuda(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
             "pinning host memory");
  return PinnedMemory(memory);
}

void order_streams(cudaStream_t earlier, cudaStream_t later) {
  if (earlier == later) return;
  const CudaEvent event = make_event();
  check_cuda(cudaEventRecord(event.get(), earlier), "recording an event");
  check_cuda(cudaStreamWaitEvent(later, event.get()), "ordering two streams");
}

bool has_happened(cudaEvent_t event, std::string_view doing) {
  const RelaxedCapture relaxed;
  const cudaError_t status = cudaEventQuery(event);
  if (status == cudaErrorNotReady) {
    static_cast<void>(cudaGetLastError());
    return false;
  }
  check_cuda(status, doing);
  return true;
}

}  // namespace stepgraph
