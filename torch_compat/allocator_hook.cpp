#include "stepgraph/torch_compat/allocator_hook.h"

#include <mutex>
#include <utility>

#include <c10/cuda/CUDACachingAllocator.h>

#include "stepgraph/torch_compat/version.h"

namespace stepgraph {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

thread_local const AllocatorHook::Answer* current_answer = nullptr;

// Torch's allocator in all but `allocate`.
class Proxy final : public caching::CUDAAllocator {
 public:
  // Storages remember the allocator that made them, so the proxy is never destroyed.
  static Proxy& instance() {
    static auto* proxy = new Proxy();
    return *proxy;
  }

  void install() {
    const std::scoped_lock lock(mutex_);
    if (users_++ > 0) return;
    torch_ = caching::get();
    caching::allocator = this;
  }

  void remove() {
    const std::scoped_lock lock(mutex_);
    if (--users_ == 0) caching::allocator = &torch();
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (current_answer == nullptr || bytes == 0) return torch().allocate(bytes);
    return (*current_answer)(bytes, torch());
  }

  c10::DeleterFnPtr raw_deleter() const override { return torch().raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    torch().copy_data(to, from, bytes);
  }
  bool initialized() override { return torch().initialized(); }
  void emptyCache(MempoolId_t pool) override { torch().emptyCache(pool); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex gpu) override {
    return torch().getDeviceStats(gpu);
  }
  void resetAccumulatedStats(DeviceIndex gpu) override { torch().resetAccumulatedStats(gpu); }
  void resetPeakStats(DeviceIndex gpu) override { torch().resetPeakStats(gpu); }
  void* raw_alloc(size_t bytes) override { return torch().raw_alloc(bytes); }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    return torch().raw_alloc_with_stream(bytes, stream);
  }
  void raw_delete(void* address) override { torch().raw_delete(address); }
  void init(int gpus) override { torch().init(gpus); }
  double getMemoryFraction(DeviceIndex gpu) override { return torch().getMemoryFraction(gpu); }
  void setMemoryFraction(double fraction, DeviceIndex gpu) override {
    torch().setMemoryFraction(fraction, gpu);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex gpu) override {
    return torch().getExpandableSegmentSizes(gpu);
  }
  void enable(bool on) override { torch().enable(on); }
  bool isEnabled() const override { return torch().isEnabled(); }
  void cacheInfo(DeviceIndex gpu, size_t* largest) override { torch().cacheInfo(gpu, largest); }
  void* getBaseAllocation(void* address, size_t* bytes) override {
    return torch().getBaseAllocation(address, bytes);
  }
  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    torch().recordStream(data, stream);
  }
  caching::SnapshotInfo snapshot(MempoolId_t pool, bool traces) override {
    return torch().snapshot(pool, traces);
  }
  void beginAllocateToPool(DeviceIndex gpu, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    torch().beginAllocateToPool(gpu, pool, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex gpu, MempoolId_t pool) override {
    torch().endAllocateToPool(gpu, pool);
  }
  void releasePool(DeviceIndex gpu, MempoolId_t pool) override { torch().releasePool(gpu, pool); }
  int getPoolUseCount(DeviceIndex gpu, MempoolId_t pool) override {
    return torch().getPoolUseCount(gpu, pool);
  }
  void createOrIncrefPool(DeviceIndex gpu, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    torch().createOrIncrefPool(gpu, pool, std::move(source));
  }
  void setUseOnOOM(DeviceIndex gpu, MempoolId_t pool, bool use) override {
    torch().setUseOnOOM(gpu, pool, use);
  }
  void setNoSplit(DeviceIndex gpu, MempoolId_t pool) override { torch().setNoSplit(gpu, pool); }
  bool checkPoolLiveAllocations(DeviceIndex gpu, MempoolId_t pool,
                                const std::unordered_set<void*>& live) override {
    return torch().checkPoolLiveAllocations(gpu, pool, live);
  }
  caching::ShareableHandle shareIpcHandle(void* address) override {
    return torch().shareIpcHandle(address);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return torch().getIpcDevPtr(std::move(handle));
  }
  bool isHistoryEnabled() override { return torch().isHistoryEnabled(); }
  void recordHistory(bool on, caching::CreateContextFn context, size_t entries,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    torch().recordHistory(on, context, entries, when, clear, skipped);
  }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    torch().attachOutOfMemoryObserver(std::move(observer));
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    torch().attachAllocatorTraceTracker(std::move(tracker));
  }
  void enablePeerAccess(DeviceIndex gpu, DeviceIndex peer) override {
    torch().enablePeerAccess(gpu, peer);
  }
  cudaError_t memcpyAsync(void* to, int to_gpu, const void* from, int from_gpu, size_t bytes,
                          cudaStream_t stream, bool peers) override {
    return torch().memcpyAsync(to, to_gpu, from, from_gpu, bytes, stream, peers);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex gpu,
                                                              MempoolId_t pool) override {
    return torch().getCheckpointState(gpu, pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex gpu, std::shared_ptr<caching::AllocatorState> state) override {
    return torch().setCheckpointPoolState(gpu, std::move(state));
  }
  std::string name() override { return torch().name(); }
#if STEPGRAPH_TORCH_SINCE(12)
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    torch().attachOomRejectionObserver(std::move(observer));
  }
#endif
#if STEPGRAPH_TORCH_SINCE(13)
  void markCaptureBegin(DeviceIndex gpu) override { torch().markCaptureBegin(gpu); }
  void markCaptureEnd(DeviceIndex gpu) override { torch().markCaptureEnd(gpu); }
#endif
#if STEPGRAPH_TORCH_SINCE(16)
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(
      const void* address) const override {
    return torch().allocation_stream_info(address);
  }
#endif

 private:
  CUDAAllocator& torch() const { return *torch_; }

  std::mutex mutex_;
  int users_ = 0;
  std::atomic<CUDAAllocator*> torch_ = nullptr;
};

}  // namespace

AllocatorHook::AllocatorHook(Answer answer)
    : answer_(std::move(answer)), outer_(std::exchange(current_answer, &answer_)) {
  Proxy::instance().install();
}

AllocatorHook::~AllocatorHook() {
  Proxy::instance().remove();
  current_answer = outer_;
}

c10::DataPtr lend(void* address, std::shared_ptr<void> owner, c10::Device gpu) {
  const auto let_go = [](void* held) { delete static_cast<std::shared_ptr<void>*>(held); };
  return {address, new std::shared_ptr<void>(std::move(owner)), let_go, gpu};
}

std::vector<int64_t> free_blocks(c10::DeviceIndex gpu) {
  std::vector<int64_t> sizes;
  for (const auto& segment : c10::cuda::CUDACachingAllocator::snapshot().segments) {
    if (segment.device != gpu || segment.stream != c10::cuda::getCurrentCUDAStream(gpu).stream() ||
        segment.owner_private_pool_id != c10::MempoolId_t())
      continue;
    for (const auto& block : segment.blocks) {
      if (!block.active) sizes.push_back(static_cast<int64_t>(block.size));
    }
  }
  std::ranges::sort(sizes, std::greater());
  return sizes;
}

}  // namespace stepgraph
