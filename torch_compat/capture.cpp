#include "stepgraph/torch_compat/capture.h"

#include <map>
#include <mutex>

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/MemPool.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "stepgraph/torch_compat/version.h"

namespace stepgraph {

namespace allocator = c10::cuda::CUDACachingAllocator;

namespace {

thread_local int open_captures = 0;

at::HostAllocator& pinned_allocator() {
  return *at::getHostAllocator(at::kCUDA);
}

}  // namespace

c10::cuda::CUDAStream compile_stream(c10::DeviceIndex gpu) {
  thread_local auto* streams = new std::map<c10::DeviceIndex, CudaStream>();
  CudaStream& stream = (*streams)[gpu];
  if (!stream) {
    const c10::cuda::CUDAGuard on_gpu(gpu);
    stream = make_stream();
  }
  return c10::cuda::getStreamFromExternal(stream.get(), gpu);
}

namespace {

std::vector<std::shared_ptr<void>> drop_workspaces(cudaStream_t stream, const void* but_for) {
  std::vector<std::shared_ptr<void>> dropped;
  for (auto* workspaces : {&at::cuda::cublas_handle_stream_to_workspace(),
                           &at::cuda::cublaslt_handle_stream_to_workspace()}) {
    const std::scoped_lock lock(workspaces->mutex);
    auto& all = workspaces->map;
    for (auto entry = all.begin(); entry != all.end();) {
      const auto own = entry++;
      if (std::get<1>(own->first) == stream && std::get<0>(own->first) != but_for)
        dropped.push_back(std::make_shared<decltype(all.extract(own))>(all.extract(own)));
    }
  }
  return dropped;
}

}  // namespace

std::vector<std::shared_ptr<void>> drop_cublas_workspaces(cudaStream_t stream) {
  return drop_workspaces(stream, nullptr);
}

std::vector<std::shared_ptr<void>> drop_default_cublas_workspaces() {
  auto& workspaces = at::cuda::cublas_handle_stream_to_workspace();
  if (const std::scoped_lock lock(workspaces.mutex); workspaces.map.empty()) return {};
  const c10::cuda::CUDAStreamGuard on_default(c10::cuda::getDefaultCUDAStream());
  cudaStream_t stream = on_default.current_stream();
  std::vector<std::shared_ptr<void>> others =
      drop_workspaces(stream, at::cuda::getCurrentCUDABlasHandle());
  drop_workspaces(stream, nullptr);
  return others;
}

GraphPool::GraphPool(c10::DeviceIndex gpu)
    : gpu_(gpu), id_(at::cuda::MemPool::graph_pool_handle(false)) {}

GraphPool::~GraphPool() {
  for (; captures_ > 0; --captures_) {
    allocator::releasePool(gpu_, id_);
    pinned_allocator().release_pool(id_);
  }
}

at::Tensor generator_words(size_t generators, c10::Device gpu) {
  return at::zeros({static_cast<int64_t>(generators), 2}, at::dtype(at::kLong).device(gpu));
}

// Gives a generator another state for a while.
class StreamCapture::CapturedGenerator {
 public:
  CapturedGenerator(at::Generator generator, const at::Tensor& words)
      : generator_(std::move(generator)) {
#if STEPGRAPH_TORCH_SINCE(12)
    draws->rng_state_seed_extragraph_ = words.narrow(0, 0, 1);
    draws->rng_state_offset_extragraph_ = words.narrow(0, 1, 1);
#else
    draws->seed_extragraph_ = words.narrow(0, 0, 1);
    draws->offset_extragraph_ = words.narrow(0, 1, 1);
    draws->capturing_ = true;
#endif
    const std::scoped_lock lock(generator_.mutex());
    own_state_ = generator_.graphsafe_get_state();
    // Torch lets a capture set the seed that it already has, and ignores the restart that eager
    // makes.
    state->seed_ = ~generator_.current_seed();
    generator_.graphsafe_set_state(
        at::make_generator<at::CUDAGeneratorImpl>(generator_.device().index(), state));
  }
  ~CapturedGenerator() {
    const std::scoped_lock lock(generator_.mutex());
    generator_.graphsafe_set_state(own_state_);
  }
  CapturedGenerator(const CapturedGenerator&) = delete;
  CapturedGenerator& operator=(const CapturedGenerator&) = delete;

  c10::intrusive_ptr<at::CUDAGeneratorState> state = c10::make_intrusive<at::CUDAGeneratorState>();
  // What captured kernels read.
#if STEPGRAPH_TORCH_SINCE(12)
  c10::intrusive_ptr<at::CUDAGeneratorCaptureState> draws =
      c10::make_intrusive<at::CUDAGeneratorCaptureState>();
#else
  c10::intrusive_ptr<at::CUDAGeneratorState> draws = state;
#endif

 private:
  at::Generator generator_;
  at::Generator own_state_;
};

#if STEPGRAPH_TORCH_SINCE(16)

// A kernel that draws now looks for torch's own graph of the capture, and finds its words there.
class StreamCapture::TorchGraph : public at::cuda::CUDAGraph {
 public:
  TorchGraph() : CUDAGraph(/*keep_graph=*/true, /*num_rng_states=*/0) {}

  void add(const CapturedGenerator& generator) {
    const std::scoped_lock lock(captured_generator_states_mutex_);
    captured_generator_states_.push_back({generator.draws, generator.state, capture_id_});
  }
  cudaGraph_t release() {
    has_graph_ = false;
    return std::exchange(graph_, nullptr);
  }
};

void StreamCapture::begin() {
  const c10::cuda::CUDAStreamGuard on_stream(c10::cuda::getStreamFromExternal(stream_, pool_.gpu_));
  torch_graph_ = std::make_shared<TorchGraph>();
  torch_graph_->capture_begin(pool_.id_, cudaStreamCaptureModeThreadLocal);
  for (const auto& generator : generators_) torch_graph_->add(*generator);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamGetCaptureInfo(stream_, &status, nullptr, &graph_), "beginning a capture");
}

cudaError_t StreamCapture::end(cudaGraph_t* graph) {
  open_ = false;
  const c10::cuda::CUDAStreamGuard on_stream(c10::cuda::getStreamFromExternal(stream_, pool_.gpu_));
  const std::shared_ptr<TorchGraph> ending = std::move(torch_graph_);
  ending->capture_end();
  pool_.holders_.push_back(ending);
  *graph = ending->release();
  return cudaSuccess;
}

#else

namespace {

void leave_pools(c10::DeviceIndex gpu, c10::MempoolId_t pool) {
  allocator::endAllocateToPool(gpu, pool);
  pinned_allocator().end_allocate_to_pool(pool);
}

}  // namespace

void StreamCapture::begin() {
  const auto is_ours = [this](cudaStream_t asking) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    return cudaStreamGetCaptureInfo(asking, &status, &id) == cudaSuccess &&
           status == cudaStreamCaptureStatusActive && id == id_;
  };
  allocator::beginAllocateToPool(pool_.gpu_, pool_.id_, is_ours);
  // Some calls upload a table from pinned memory, which the graph then reads in each replay.
  pinned_allocator().begin_allocate_to_pool(
      pool_.id_, [is_ours](c10::Stream asking) { return is_ours(c10::cuda::CUDAStream(asking)); });
  ++pool_.captures_;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cudaError_t error = cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal);
  if (error == cudaSuccess) error = cudaStreamGetCaptureInfo(stream_, &status, &id, &graph_);
  if (error != cudaSuccess) leave_pools(pool_.gpu_, pool_.id_);
  check_cuda(error, "beginning a capture");
  id_ = id;
#if STEPGRAPH_TORCH_SINCE(12)
  for (const auto& generator : generators_) {
    const std::scoped_lock lock(generator->state->capture_states_mutex_);
    generator->state->capture_states_[id] = generator->draws;
  }
#endif
#if STEPGRAPH_TORCH_SINCE(13)
  allocator::markCaptureBegin(pool_.gpu_);
#endif
}

cudaError_t StreamCapture::end(cudaGraph_t* graph) {
  open_ = false;
  const cudaError_t status = cudaStreamEndCapture(stream_, graph);
#if STEPGRAPH_TORCH_SINCE(13)
  allocator::markCaptureEnd(pool_.gpu_);
#endif
  leave_pools(pool_.gpu_, pool_.id_);
  return status;
}

#endif

StreamCapture::StreamCapture(cudaStream_t stream, GraphPool& pool,
                             const std::vector<at::Generator>& generators, const at::Tensor& words)
    : stream_(stream), pool_(pool) {
  for (int64_t i = 0; i < std::ssize(generators); ++i) {
    generators_.push_back(std::make_unique<CapturedGenerator>(generators[i], words[i]));
  }
  begin();
  ++open_captures;
}

bool StreamCapture::active() {
  return open_captures > 0;
}

StreamCapture::~StreamCapture() {
  --open_captures;
  if (!open_) return;
  cudaGraph_t graph = nullptr;
  try {
    check_cuda(end(&graph), "ending a capture");
  } catch (const std::exception&) {
    static_cast<void>(cudaGetLastError());  // what broke the capture is on its way
  }
  const CudaGraph unwanted(graph);
}

std::vector<int64_t> StreamCapture::offsets() const {
  std::vector<int64_t> all;
  all.reserve(generators_.size());
  for (const auto& generator : generators_) {
    all.push_back(static_cast<int64_t>(generator->draws->offset_intragraph_));
  }
  return all;
}

void StreamCapture::set_offset(size_t generator, int64_t offset) {
  generators_[generator]->draws->offset_intragraph_ = offset;
}

std::span<const cudaGraphNode_t> StreamCapture::last_nodes(cudaStream_t stream) const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  check_cuda(cudaStreamIsCapturing(stream_, &status), "looking at a capture");
  check_cuda(
      status == cudaStreamCaptureStatusActive
          ? cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count)
          : cudaErrorStreamCaptureInvalidated,
      "capturing the step");
  return {nodes, status == cudaStreamCaptureStatusActive ? count : 0};
}

std::vector<cudaGraphNode_t> StreamCapture::leaves() const {
  size_t count = 0;
  check_cuda(cudaGraphGetNodes(graph_, nullptr, &count), "looking at a capture");
  std::vector<cudaGraphNode_t> nodes(count);
  if (count > 0)
    check_cuda(cudaGraphGetNodes(graph_, nodes.data(), &count), "looking at a capture");
  std::erase_if(nodes, [](cudaGraphNode_t node) {
    size_t followers = 0;
    check_cuda(cudaGraphNodeGetDependentNodes(node, nullptr, nullptr, &followers),
               "looking at a capture");
    return followers > 0;
  });
  return nodes;
}

CudaGraph StreamCapture::finish() {
  cudaGraph_t graph = nullptr;
  check_cuda(end(&graph), "ending a capture");
  return CudaGraph(graph);
}

}  // namespace stepgraph
