#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "stepgraph/collectives/common/membership.h"
#include "stepgraph/collectives/watchdog/diagnosis.h"

namespace stepgraph {

/// The purpose of a round in which ranks compare what they have compiled.
inline constexpr const char* agreement_purpose = "the comparison of compiled steps";

/// One communicator's place in the store, where ranks meet in numbered rounds. Every call ends in
/// bounded time, even if the store's host is suspended.
class Rendezvous {
 public:
  /// Ends a wait in place of the timeout. It must own what it uses, and is called on any thread.
  using GiveUp = std::function<bool()>;

  Rendezvous(const Membership& membership, std::chrono::milliseconds timeout);

  const Membership& membership() const { return membership_; }
  bool hosts_store() const;
  /// Of all its keys.
  const std::string& prefix() const { return prefix_; }

  /// Every rank's `value`, of any length, in rank order. Throws CollectiveError that names the
  /// ranks that did not come, have left, or came with another `purpose`.
  std::vector<std::string> gather(const std::string& purpose, std::string value,
                                  const GiveUp& give_up = nullptr);

  /// Leaves `value` for one rank, and does not wait for it.
  void send(int peer, const std::string& purpose, std::string value, const GiveUp& give_up);
  std::string receive(int peer, const std::string& purpose, const GiveUp& give_up);

  /// Tells the others where this rank's Lifeline is.
  void announce(const std::string& place);

  /// If the others' next round is an agreement, it fails with `reason`. An empty one withdraws it.
  void excuse(const std::string& reason);

  /// Tells the others that this rank takes no further part. A rank that hosts the store stays until
  /// they are done with it, or busy no longer.
  void leave(const LastWord& word) noexcept;

 private:
  class Connection;

  /// Calls a method of the connection in bounded time, on a thread that owns the arguments.
  template <typename Method, typename... Arguments>
  auto connected(const GiveUp& give_up, Method method, Arguments... arguments);
  void run_bounded(std::chrono::milliseconds limit, std::function<void()> call,
                   const GiveUp& give_up = nullptr);

  Membership membership_;
  std::chrono::milliseconds timeout_;
  std::string prefix_;
  std::atomic<bool> excused_ = false;
  std::mutex mutex_;
  std::shared_ptr<Connection>
      connection_;  // none for a single rank, or once the store is out of reach
};

}  // namespace stepgraph
