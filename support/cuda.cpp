#include "stepgraph/support/cuda.h"

#include <algorithm>
#include <string>

#include <cuda.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

std::string format_version(int code) {
  return fmt::format("{}.{}", code / 1000, code % 1000 / 10);
}

// The runtime turns an old driver down before it asks for GPUs, and a machine without any may
// still have the driver's library.
bool driver_finds_no_gpu() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const auto init =
      reinterpret_cast<decltype(&cuInit)>(driver != nullptr ? dlsym(driver, "cuInit") : nullptr);
  if (init == nullptr) return true;
  const CUresult result = init(0);
  return result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY;
}

}  // namespace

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
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  static_cast<void>(cudaGetLastError());
  if (status == cudaErrorNoDevice || driver_finds_no_gpu()) return 0;

  int driver = 0;
  static_cast<void>(cudaDriverGetVersion(&driver));  // fails only for a null pointer
  const std::string versions =
      fmt::format("The NVIDIA driver supports CUDA {}, and stepgraph uses CUDA {}.",
                  format_version(driver), format_version(CUDART_VERSION));
  constexpr const char* way_out = "or choose the CPU: --device cpu, or the option `device`.";
  if (status == cudaErrorInsufficientDriver)
    throw CudaError(fmt::format("{} Update the driver, which is too old, {}", versions, way_out));
  throw CudaError(fmt::format("CUDA cannot start: {} ({}). {} Check the driver with nvidia-smi, {}",
                              cudaGetErrorString(status), cudaGetErrorName(status), versions,
                              way_out));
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

std::shared_ptr<int> make_device_flag() {
  constexpr size_t page = size_t{64} << 10;  // so that no other data moves with it
  constexpr std::string_view doing = "making a flag for the GPU";
  const int gpu = current_gpu();
  int concurrent = 0;
  check_cuda(cudaDeviceGetAttribute(&concurrent, cudaDevAttrConcurrentManagedAccess, gpu), doing);
  std::shared_ptr<void> memory;
  if (concurrent != 0) {
    void* managed = nullptr;
    check_cuda(cudaMallocManaged(&managed, page), doing);
    memory.reset(managed, cudaFree);
    check_cuda(cudaMemAdvise(managed, page, cudaMemAdviseSetReadMostly,
                             {.type = cudaMemLocationTypeDevice, .id = gpu}),
               doing);
  } else {
    memory = make_pinned(sizeof(int));
  }
  std::shared_ptr<int> flag = std::static_pointer_cast<int>(memory);
  *flag = 0;
  return flag;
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

CudaGraph capture_repeats(const std::function<void(cudaStream_t)>& launch, int repeats,
                          cudaStream_t stream, std::string_view doing) {
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), doing);
  cudaGraph_t raw = nullptr;
  try {
    for (int i = 0; i < repeats; ++i) launch(stream);
  } catch (...) {
    static_cast<void>(cudaStreamEndCapture(stream, &raw));
    const CudaGraph dropped(raw);
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream, &raw), doing);
  return CudaGraph(raw);
}

}  // namespace stepgraph
