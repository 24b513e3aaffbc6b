#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "stepgraph/collectives/common/membership.h"
#include "stepgraph/collectives/watchdog/diagnosis.h"
#include "stepgraph/collectives/watchdog/health.h"
#include "stepgraph/collectives/watchdog/journal.h"

namespace stepgraph {

/// A place in a device's queue of work.
class Marker {
 public:
  virtual ~Marker() = default;
  virtual bool reached() const = 0;
};

/// All that the watchdog needs of CUDA, NCCL and the other ranks. It calls these on its own
/// threads, with no lock held.
class Surroundings {
 public:
  virtual ~Surroundings() = default;

  /// On the poller: a failure of work that is under way. It may also free what is no longer needed.
  virtual std::optional<std::string> poll() = 0;

  // On the timer, so each ends in bounded time.
  virtual RollCall listen() = 0;
  virtual void say(const LastWord& word) = 0;
  virtual void abort() = 0;
  /// That of a group of torch.distributed, which stands for all others.
  virtual std::optional<std::chrono::milliseconds> stock_timeout() { return std::nullopt; }
};

/// Ends a communicator whose work hangs, whose back end fails, or whose peer has given up.
///
/// | Thread | Does                                             | May block in                |
/// |--------|--------------------------------------------------|-----------------------------|
/// | poller | drops finished items, asks for async errors      | CUDA, behind a stuck kernel |
/// | timer  | reads the journal and the peers' words, gives up | nothing                     |
///
/// Giving up takes these steps. An aborted NCCL kernel hands its neighbours rubbish, so no rank
/// aborts until all that still answer have disabled their updates.
///
/// 1. Disable this rank's updates.
/// 2. Tell the others, who do the same, and wait a second at most for their words.
/// 3. Explain the failure.
/// 4. Abort.
class Watchdog {
 public:
  struct Item {
    std::shared_ptr<const Marker> marker;
    /// A replay has a label or a step, and is timed as a whole. A collective's clock starts only
    /// when the device reaches it.
    std::string label;
    int64_t step = 0;
    std::shared_ptr<void> kept;  ///< lives until the marker is reached
  };

  Watchdog(Membership membership, std::chrono::milliseconds timeout, Health& health,
           Journal& journal, Surroundings& surroundings);
  ~Watchdog();

  void watch(Item item);

  /// How many items are not yet known to have ended.
  size_t pending() const;

 private:
  struct Oldest {
    uint64_t retired = 0;  // before it
    std::string replay;    // its label, if it is a replay
    bool is_step = false;
  };

  bool sleep_for_a_tick();
  Oldest oldest() const;
  bool retire_oldest();
  void run_poller();
  void run_timer();
  /// Returns a dead rank that the device is waiting for.
  std::optional<int> heed_peers(const Journal::Position& position);
  void give_up();

  const Membership membership_;
  const std::chrono::milliseconds timeout_;
  Health& health_;
  Journal& journal_;
  Surroundings& surroundings_;

  mutable std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  std::deque<Item> items_;  // only the poller removes any
  uint64_t retired_ = 0;

  std::thread poller_;
  std::thread timer_;
};

}  // namespace stepgraph
