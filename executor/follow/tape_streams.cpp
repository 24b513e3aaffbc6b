#include "stepgraph/executor/follow/tape_streams.h"

#include <algorithm>

#include <c10/cuda/CUDACachingAllocator.h>

#include "stepgraph/support/cuda.h"

namespace stepgraph {

void TapeStreams::add(Stream stream) {
  if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
}

void TapeStreams::add(cudaEvent_t event, Stream recorded_on, std::shared_ptr<void> owner) {
  add(recorded_on);
  events_.insert_or_assign(event, Record{recorded_on, std::move(owner)});
}

void TapeStreams::before_run(Stream on) const {
  for (const Stream& stream : streams_) {
    if (stream != on) order_streams(stream, on);
  }
}

void TapeStreams::after_run(Stream on, std::span<const c10::Storage> kept) const {
  for (const Stream& stream : streams_) {
    if (stream == on) continue;
    order_streams(on, stream);
    for (const c10::Storage& storage : kept) {
      if (storage.device().is_cuda())
        c10::cuda::CUDACachingAllocator::recordStream(storage.data_ptr(), stream);
    }
  }
  for (const auto& [event, record] : events_)
    check_cuda(cudaEventRecord(event, record.stream), "recording the step's event");
}

}  // namespace stepgraph
