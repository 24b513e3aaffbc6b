#include "stepgraph/collectives/engine/completion.h"

#include <utility>

#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

cudaStream_t raw(c10::Stream stream) {
  if (!stream.device().is_cuda()) {
    throw InputError(
        "Only a CUDA stream can wait for work on a GPU. The host calls synchronize().");
  }
  return c10::cuda::CUDAStream(stream).stream();
}

void wait_for(const CudaEvent& event, c10::Stream stream) {
  auto* const waiting = raw(stream);
  const c10::DeviceGuard guard(stream.device());  // the default stream is the current device's
  check_cuda(cudaStreamWaitEvent(waiting, event.get()), "ordering a stream after a collective");
}

// On the CPU it has no event, and has ended.
class EventCompletion final : public StreamCompletion,
                              public std::enable_shared_from_this<EventCompletion> {
 public:
  EventCompletion(std::shared_ptr<CompletionSource> source, c10::Stream stream,
                  std::shared_ptr<Site> site)
      : source_(std::move(source)),
        site_(std::move(site)),
        device_(stream.device()),
        order_(++source_->count) {
    if (!device_.is_cuda()) return;
    const c10::DeviceGuard guard(device_);
    event_ = source_->take_event();
    check_cuda(cudaEventRecord(event_.get(), raw(stream)), "marking the end of a collective");
  }
  ~EventCompletion() override {
    if (!event_) return;
    const std::scoped_lock lock(source_->mutex);
    source_->spare_events.push_back(std::move(event_));
  }

  bool reached() const override {
    if (!event_ || succeeded_) return true;
    const c10::DeviceGuard guard(device_);
    if (!has_happened(event_.get(), "waiting for a collective")) return false;
    if (!health().failing()) succeeded_ = true;  // an abort ends the work too, with wrong values
    return true;
  }

  bool done() const override {
    const bool ended = reached();
    if (event_ && !succeeded_) health().check();
    return ended;
  }

  void wait(std::optional<c10::Stream> stream) const override {
    if (!event_) return;
    if (!succeeded_ && health().explained()) health().check();
    const c10::Stream waiting = stream.value_or(current_stream(device_));
    if (!is_capturing(waiting)) {
      wait_for(event_, waiting);
    } else if (!done()) {
      throw CollectiveError(
          "A capture cannot wait for a collective that began outside it. Wait for the collective "
          "before the capture begins.");
    }
  }

  bool timed() const override { return site_ && site_->timed; }

  Duration duration() const override {
    if (!site_) throw Error("A watched graph has no duration. Put timing events round its launch.");
    if (!timed()) {
      throw Error(
          "This work has no duration, since timing was off when it was made. Call enable_timing() "
          "first.");
    }
    if (!done())
      throw Error("This work has no duration yet, since it is unfinished. Call synchronize().");
    return report().duration.value();
  }

  void on_complete(Hook hook) override {
    const auto self = shared_from_this();
    source_->journal->hook_queue().post(
        order_, [self] { return self->reached() || self->health().settled(); },
        [self, hook = std::move(hook)] { hook(self->report()); });
  }

 private:
  const Health& health() const { return source_->journal->health(); }

  Report report() const {
    Report report{.operation = "watch"};
    if (site_) {
      report = source_->journal->report_of(*site_).value_or(
          Report{.operation = site_->operation, .bytes = site_->bytes});
    }
    try {
      done();
      report.error.clear();
    } catch (const Error& error) {
      report.error = error.what();
    }
    return report;
  }

  std::shared_ptr<CompletionSource> source_;
  std::shared_ptr<Site> site_;
  c10::Device device_;
  int64_t order_;
  CudaEvent event_;
  mutable std::atomic<bool> succeeded_ = false;
};

// Its event belongs to the capture, and is never queried.
class CapturedCompletion final : public Completion {
 public:
  CapturedCompletion(std::shared_ptr<Journal> journal, c10::Stream stream,
                     std::shared_ptr<Site> site)
      : journal_(std::move(journal)), site_(std::move(site)), device_(stream.device()) {
    if (!site_) return;
    const c10::DeviceGuard guard(device_);
    event_ = make_event();
    check_cuda(cudaEventRecord(event_.get(), raw(stream)), "marking the end of a collective");
  }

  void wait(std::optional<c10::Stream> stream) const override {
    if (!event_) return;
    try {
      wait_for(event_, stream.value_or(current_stream(device_)));
    } catch (const CudaError&) {
      throw CollectiveError(
          "Captured work can be waited for only inside its capture. Outside, order the stream "
          "after the graph's launch.");
    }
  }

  bool done() const override {
    throw CollectiveError(
        "The host cannot wait for a collective inside a compiled step or a capture, since it runs "
        "only when the graph is replayed. Call wait() here, and synchronize with the replay.");
  }

  bool timed() const override { return site_ && journal_->timing(); }

  Duration duration() const override {
    if (!site_) throw Error("In a compiled step, Replay::collectives() has the durations.");
    const std::optional<Report> last = journal_->report_of(*site_);
    if (!last) throw Error("This captured work has no duration yet, since no replay has finished.");
    if (!last->duration) {
      throw Error(
          "This captured work has no duration, since timing was off in its latest replay. Call "
          "enable_timing(), and replay.");
    }
    return *last->duration;
  }

  void on_complete(Hook /*hook*/) override {
    throw CollectiveError(
        "A collective inside a compiled step or a capture ends once for each replay. Give the hook "
        "to the communicator, or to the replay.");
  }

 private:
  std::shared_ptr<Journal> journal_;
  std::shared_ptr<Site> site_;
  c10::Device device_;
  CudaEvent event_;
};

}  // namespace

CudaEvent CompletionSource::take_event() {
  const std::scoped_lock lock(mutex);
  if (spare_events.empty()) return make_event();
  CudaEvent event = std::move(spare_events.back());
  spare_events.pop_back();
  return event;
}

std::shared_ptr<StreamCompletion> mark_end(const std::shared_ptr<CompletionSource>& source,
                                           c10::Stream stream, std::shared_ptr<Site> site) {
  return std::make_shared<EventCompletion>(source, stream, std::move(site));
}

std::shared_ptr<Completion> mark_captured_end(const std::shared_ptr<Journal>& journal,
                                              c10::Stream stream, std::shared_ptr<Site> site) {
  return std::make_shared<CapturedCompletion>(journal, stream, std::move(site));
}

c10::Stream current_stream(c10::Device device) {
  if (device.is_cuda()) return c10::cuda::getCurrentCUDAStream(device.index());
  return c10::Stream(c10::Stream::DEFAULT, device);
}

bool is_capturing(c10::Stream stream) {
  return stream.device().is_cuda() && is_capturing(raw(stream));
}

}  // namespace stepgraph
