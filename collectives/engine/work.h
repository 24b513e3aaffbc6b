#pragma once

#include <memory>
#include <optional>
#include <utility>

#include <c10/core/Stream.h>

#include "stepgraph/collectives/common/report.h"

namespace stepgraph {

/// What stands behind a Work.
class Completion {
 public:
  virtual ~Completion() = default;
  /// Orders `stream`, or else the current stream, after the work.
  virtual void wait(std::optional<c10::Stream> stream) const = 0;
  virtual bool done() const = 0;
  virtual bool timed() const = 0;
  virtual Duration duration() const = 0;
  virtual void on_complete(Hook hook) = 0;
};

/// A handle on a collective or a watched graph. Dropping it cancels nothing.
class Work {
 public:
  /// An empty handle, which counts as done.
  Work() = default;
  explicit Work(std::shared_ptr<Completion> completion) : completion_(std::move(completion)) {}

  /// Orders `stream` after the work, and returns at once.
  void wait(c10::Stream stream) const;
  /// The same for the current stream.
  void wait() const;

  /// Blocks the host until the work ends. Throws CollectiveError if it failed, or if it was
  /// recorded or captured, and so has no end that the host could see.
  void synchronize() const;
  /// Whether the work has ended. Throws where synchronize() does.
  bool done() const { return !completion_ || completion_->done(); }

  /// Whether timing was on when it was made.
  bool timed() const { return completion_ && completion_->timed(); }
  /// Its time on the device, which includes waiting for other ranks. For captured work, that of the
  /// latest replay. Throws Error if timing was off, or it has not ended.
  Duration duration() const { return completion().duration(); }

  /// Runs `hook` once, after the device has finished the work or it has failed.
  void on_complete(Hook hook) const;

 private:
  Completion& completion() const;

  std::shared_ptr<Completion> completion_;
};

}  // namespace stepgraph
