// What becomes of a followed step's changes of stream, and of its events.
#include <c10/cuda/CUDAGuard.h>

#include "stepgraph/executor/follow/request.h"
#include "stepgraph/executor/outside/anchor.h"

namespace stepgraph {

// A stream that has run the tape comes before the next one. Autograd orders streams with events of
// its own, which were recorded before the tape's work was there.
bool Follower::enter_stream() {
  const c10::cuda::CUDAStream now = c10::cuda::getCurrentCUDAStream(device().index());
  if (stream_ == now && !stream_captures_) return true;
  stream_captures_ = is_capturing(now.stream());
  if (stream_ && stream_ != now && !can_order(now))
    split("a change of stream", "Keep the step on one stream.");
  if (stream_ && stream_ != now && !stream_captures_) {
    const c10::cuda::CUDAGuard on_device(device());
    if (stream_has_run_tape_ && !is_capturing(stream_->stream())) order_streams(*stream_, now);
    note_order(now, nullptr, nullptr);
  }
  stream_ = now;
  return !stream_captures_;
}

// A tape waits for all its streams. One of them may be waiting for a message that another rank
// sends only once it has that tape's results.
bool Follower::can_order(c10::cuda::CUDAStream stream) const {
  return stream.device() == device() && !is_capturing(stream.stream()) && !stock_.has_messages() &&
         Communicator::oldest_own() == nullptr;
}

void Follower::note_order(c10::cuda::CUDAStream stream, cudaEvent_t event,
                          std::shared_ptr<void> owner) {
  const auto lock = lock_tapes();
  ++course_.waits;
  if (tape_.empty()) return;
  if (stream_) streams_.add(*stream_);
  event != nullptr ? streams_.add(event, stream, std::move(owner)) : streams_.add(stream);
}

// A storage that the tape makes has no memory yet, and gets this when it does.
bool Follower::take_stream_of_use(Request& request) {
  if (request.facts.name != "aten::record_stream" ||
      !tape_.makes(storage_of(request.arguments()[0].toTensor())))
    return false;
  const c10::cuda::CUDAStream stream(request.stack.back().toStream());
  if (!can_order(stream)) return false;
  note_order(stream, nullptr, nullptr);
  note_break(request.facts.name);
  torch::jit::drop(request.stack, request.arguments().size());
  return true;
}

}  // namespace stepgraph
