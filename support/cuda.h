#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>

#include <cuda_runtime_api.h>

#include "stepgraph/support/priority.h"

namespace stepgraph {

/// Throws CudaError, saying what was being done, unless `status` is success.
void check_cuda(cudaError_t status, std::string_view doing);

/// 0 without a driver or a GPU. Throws CudaError for a driver that is too old or does not start.
int gpu_count();

int current_gpu();

bool is_capturing(cudaStream_t stream);

template <auto destroy>
struct Destroyer {
  // A failure here comes from a broken or unloaded context, which has freed the handle anyway.
  void operator()(auto raw) const { static_cast<void>(destroy(raw)); }
};

/// The move-only owner under every CUDA handle.
template <typename Raw, auto destroy>
using Handle = std::unique_ptr<std::remove_pointer_t<Raw>, Destroyer<destroy>>;

using CudaStream = Handle<cudaStream_t, cudaStreamDestroy>;
using CudaEvent = Handle<cudaEvent_t, cudaEventDestroy>;
using CudaGraph = Handle<cudaGraph_t, cudaGraphDestroy>;
using CudaGraphExec = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;
using PinnedMemory = Handle<void*, cudaFreeHost>;

/// A non-blocking stream on the current device. Torch's pool streams are handed out in turn and
/// can alias, so stepgraph makes its own.
CudaStream make_stream(Priority priority = Priority::normal);

CudaEvent make_event(bool timing = false);

/// Host memory that kernels can read and write at the same address.
PinnedMemory make_pinned(size_t bytes);

/// A word, at first 0, that the host writes with a plain store and kernels on the current GPU read.
///
/// A store needs no stream, so a stuck one cannot hold it up. Where the GPU shares managed memory
/// with the host while it runs, it reads a copy of its own, which the driver drops before a store
/// lands. Elsewhere it reads pinned memory, which costs a kernel about 1.3 µs more.
std::shared_ptr<int> make_device_flag();

/// Makes `later` wait for what `earlier` holds now.
void order_streams(cudaStream_t earlier, cudaStream_t later);

/// Whether the event has happened. It breaks no capture, on this or another thread.
bool has_happened(cudaEvent_t event, std::string_view doing);

/// The graph of `repeats` calls that put work on `stream`. The capture ends even if one throws.
CudaGraph capture_repeats(const std::function<void(cudaStream_t)>& launch, int repeats,
                          cudaStream_t stream, std::string_view doing);

/// While it lives, this thread may make the calls that a capture would otherwise forbid.
class RelaxedCapture {
 public:
  RelaxedCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  ~RelaxedCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace stepgraph
