#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include <c10/core/Stream.h>

#include "stepgraph/collectives/engine/work.h"
#include "stepgraph/collectives/watchdog/journal.h"
#include "stepgraph/collectives/watchdog/watchdog.h"
#include "stepgraph/support/cuda.h"

namespace stepgraph {

/// The end of work that a device really runs.
class StreamCompletion : public Completion, public Marker {};

/// What one communicator's completions share: events that they use again and again.
struct CompletionSource {
  std::shared_ptr<Journal> journal;
  std::atomic<int64_t> count = 0;
  std::mutex mutex;
  std::vector<CudaEvent> spare_events;

  CudaEvent take_event();
};

/// The end of what `stream`, which is not capturing, holds now: the collective `site`, or without
/// one a graph that is watched.
std::shared_ptr<StreamCompletion> mark_end(const std::shared_ptr<CompletionSource>& source,
                                           c10::Stream stream, std::shared_ptr<Site> site);

/// The end of the collective `site` in a capture on `stream`. Streams can wait for it, and the
/// host cannot. Without a site, it is part of a compiled step, whose plan does the ordering.
std::shared_ptr<Completion> mark_captured_end(const std::shared_ptr<Journal>& journal,
                                              c10::Stream stream, std::shared_ptr<Site> site);

/// The thread's current stream on `device`, which may be the CPU.
c10::Stream current_stream(c10::Device device);

bool is_capturing(c10::Stream stream);

}  // namespace stepgraph
