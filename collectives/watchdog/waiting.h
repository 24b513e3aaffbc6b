// The ways to wait for what may never come.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <string>
#include <thread>

namespace stepgraph {

using Clock = std::chrono::steady_clock;

/// `60 s`, `0.25 s`
std::string format_seconds(std::chrono::milliseconds duration);

/// Asks `ready` until it says yes, often at first and then less so. False if `deadline` came first.
bool poll_until(const std::function<bool()>& ready,
                Clock::time_point deadline = Clock::time_point::max());

/// Runs a call that may never return. One that is still running in the end is left behind, so it
/// must own all that it touches.
class HelperThread {
 public:
  explicit HelperThread(std::function<void()> call);
  ~HelperThread();

  /// Whether the call ended within `limit`. Throws what the call threw.
  bool finish(std::chrono::milliseconds limit);

 private:
  std::future<void> result_;
  std::thread thread_;
};

void note_busy_peer();

/// While it lives, this process waits for other ranks.
///
/// A timeout starts again with each sign of life from a busy rank. That holds for all waits of the
/// process, whichever communicator brought the sign, since the rank that is waited for may itself
/// be waiting for the busy one. A rank that waits gives no such sign, or ranks that are all busy
/// and wait for each other would wait for ever.
class PeerWait {
 public:
  PeerWait();
  ~PeerWait();
  PeerWait(const PeerWait&) = delete;
  PeerWait& operator=(const PeerWait&) = delete;

  static bool any();

  /// Since its start, or since a peer was last busy.
  Clock::duration elapsed() const;

 private:
  Clock::time_point start_ = Clock::now();
};

/// poll_until, with a limit on a PeerWait's time.
bool wait_for_peers(const std::function<bool()>& ready, std::chrono::milliseconds limit);

}  // namespace stepgraph
