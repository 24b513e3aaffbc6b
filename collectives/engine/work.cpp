#include "stepgraph/collectives/engine/work.h"

#include "stepgraph/collectives/watchdog/waiting.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/host_hooks.h"

namespace stepgraph {

void Work::wait(c10::Stream stream) const {
  if (completion_) completion_->wait(stream);
}

void Work::wait() const {
  if (completion_) completion_->wait(std::nullopt);
}

void Work::synchronize() const {
  // The watchdog has the deadline: done() throws once it has passed.
  poll_until([this] {
    HostHooks::check_interrupt();
    return done();
  });
}

void Work::on_complete(Hook hook) const {
  if (!hook) throw InputError("on_complete needs a function to call.");
  completion().on_complete(std::move(hook));
}

Completion& Work::completion() const {
  if (!completion_)
    throw Error("This Work is an empty handle. Use one that a collective returned.");
  return *completion_;
}

}  // namespace stepgraph
