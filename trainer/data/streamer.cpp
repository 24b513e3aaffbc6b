#include "stepgraph/trainer/data/streamer.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "stepgraph/collectives/common/busy.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph {
namespace {

constexpr std::string_view doing = "streaming the data";

// Most of their time goes to waiting for memory or the disk, so they help even on few cores.
constexpr int filling_threads = 6;

template <typename Work>
auto start_on(c10::ThreadPool& pool, Work work) {
  const auto task = std::make_shared<std::packaged_task<decltype(work())()>>(std::move(work));
  auto result = task->get_future();
  pool.run([task] { (*task)(); });
  return result;
}

cudaStream_t current_stream() {
  return c10::cuda::getCurrentCUDAStream();
}

}  // namespace

void Chunk::add(std::span<const int64_t> batch, const FeedOptions& options) {
  const Share share = Share::of(std::ssize(batch), options.rank, options.ranks);
  const auto own = share.rows > 0 ? batch.subspan(share.first, share.rows) : batch.first(1);
  starts.insert(starts.end(), own.begin(), own.end());
  sizes.push_back(std::ssize(own));
  shares.push_back(share);
}

std::vector<Batch> Chunk::batches_of(const std::vector<at::Tensor>& fields) const {
  std::vector<Batch> batches(shares.size());
  for (size_t i = 0; i < batches.size(); ++i) {
    batches[i].tensors.reserve(fields.size());
    batches[i].rows = shares[i].rows;
    batches[i].total_rows = shares[i].total_rows;
  }
  // Autograd's record of a view costs as much as the view, and data has no gradient.
  const at::AutoDispatchBelowADInplaceOrView plain_views;
  for (const at::Tensor& field : fields) {
    std::vector<at::Tensor> slices = field.split_with_sizes(sizes);
    for (size_t i = 0; i < batches.size(); ++i) batches[i].tensors.push_back(std::move(slices[i]));
  }
  return batches;
}

Streamer::Streamer(const HostRows& source, int64_t most_rows, at::Device device,
                   std::function<Chunk()> draw)
    : source_(source), device_(device), draw_(std::move(draw)), pool_(filling_threads + 1) {
  drawn_ = start_on(pool_, draw_);
  const c10::DeviceGuard on_device(device_);
  if (device_.is_cuda()) copy_stream_ = make_stream();
  for (Slot& slot : slots_) {
    slot.on_host =
        source_.make_room(most_rows, at::TensorOptions().pinned_memory(device_.is_cuda()));
    slot.on_device =
        copy_stream_ ? source_.make_room(most_rows, at::device(device_)) : slot.on_host;
    if (!copy_stream_) continue;
    slot.uploaded = make_event();
    slot.taken = make_event();
    // Work on this stream may still be using what the allocator has just handed out.
    check_cuda(cudaEventRecord(slot.taken.get(), current_stream()), doing);
  }
  start_filling(slots_[0]);
  upload(slots_[0]);
  start_filling(slots_[1]);
}

// The buffers go back to torch, which knows of neither stream.
Streamer::~Streamer() {
  if (!copy_stream_) return;
  static_cast<void>(cudaStreamSynchronize(copy_stream_.get()));
  for (const Slot& slot : slots_) static_cast<void>(cudaEventSynchronize(slot.taken.get()));
}

void Streamer::start_filling(Slot& slot) {
  if (copy_stream_) check_cuda(cudaEventSynchronize(slot.uploaded.get()), doing);
  slot.chunk = drawn_.get();
  drawn_ = start_on(pool_, draw_);
  const std::span<const int64_t> starts = slot.chunk.starts;
  const int64_t each = ceil_div(std::ssize(starts), filling_threads);
  for (int64_t first = 0; first < std::ssize(starts); first += each) {
    const auto some = starts.subspan(first, std::min(each, std::ssize(starts) - first));
    fills_.push_back(
        start_on(pool_, [this, &slot, some, first] { source_.copy(some, slot.on_host, first); }));
  }
}

void Streamer::upload(Slot& slot) {
  for (std::future<void>& fill : std::exchange(fills_, {})) {
    std::optional<Busy> busy;
    if (fill.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready)
      busy.emplace("reading the data");
    fill.get();
  }
  if (!copy_stream_) return;
  check_cuda(cudaStreamWaitEvent(copy_stream_.get(), slot.taken.get()), doing);
  for (size_t i = 0; i < slot.on_host.size(); ++i) {
    const at::Tensor rows = slot.on_host[i].slice(0, 0, std::ssize(slot.chunk.starts));
    check_cuda(cudaMemcpyAsync(slot.on_device[i].data_ptr(), rows.const_data_ptr(), rows.nbytes(),
                               cudaMemcpyHostToDevice, copy_stream_.get()),
               doing);
  }
  check_cuda(cudaEventRecord(slot.uploaded.get(), copy_stream_.get()), doing);
}

std::pair<Chunk, std::vector<at::Tensor>> Streamer::next() {
  const c10::DeviceGuard on_device(device_);
  Slot& slot = slots_[turn_];
  turn_ = 1 - turn_;
  if (copy_stream_) check_cuda(cudaStreamWaitEvent(current_stream(), slot.uploaded.get()), doing);
  std::vector<at::Tensor> taken = mapped(slot.on_device, [&](const at::Tensor& column) {
    return column.slice(0, 0, std::ssize(slot.chunk.starts)).clone();
  });
  if (copy_stream_) check_cuda(cudaEventRecord(slot.taken.get(), current_stream()), doing);
  Chunk chunk = std::move(slot.chunk);
  upload(slots_[turn_]);
  start_filling(slot);
  return {std::move(chunk), std::move(taken)};
}

}  // namespace stepgraph
