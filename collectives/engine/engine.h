#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "stepgraph/collectives/backends/backend.h"
#include "stepgraph/collectives/common/options.h"
#include "stepgraph/collectives/engine/completion.h"
#include "stepgraph/collectives/engine/graph_holds.h"
#include "stepgraph/collectives/engine/work.h"
#include "stepgraph/collectives/rendezvous/lifeline.h"
#include "stepgraph/collectives/rendezvous/peers.h"
#include "stepgraph/collectives/watchdog/watchdog.h"

namespace stepgraph {

class Lanes;

/// It keeps deadlines far from overflow.
inline constexpr std::chrono::milliseconds longest_timeout = std::chrono::days(365);

/// What stands behind a Communicator. engine.cpp has its life and its failures, and issuing.cpp the
/// ways in which a collective reaches the device.
class Engine final : private Surroundings {
 public:
  /// The options name a device. A sub-group has a `parent`, and a stock group its own back end.
  Engine(int64_t id, const Membership& membership, const CommunicatorOptions& options,
         const Engine* parent, std::unique_ptr<Backend> stock = nullptr);
  ~Engine() override;

  int64_t id() const { return id_; }
  const Membership& membership() const { return rendezvous_.membership(); }
  /// The same on all of its ranks, and for no other communicator.
  const std::string& name() const { return rendezvous_.prefix(); }
  /// Whether it only watches a group of torch.distributed.
  bool is_stock() const { return membership().stock_store != nullptr; }
  bool closed() const { return closed_; }
  const CommunicatorOptions& options() const { return options_; }
  c10::Device device() const { return *options_.device; }
  c10::Stream stream() const;
  const int* abort_flag() const { return abort_flag_.get(); }
  const std::shared_ptr<Journal>& journal() const { return journal_; }
  const std::shared_ptr<Health>& health() const { return health_; }
  Watchdog& watchdog() { return *watchdog_; }
  Backend& backend() { return *backend_; }

  /// What the communicator's calls do.
  Work submit(Operation operation, const CallOptions& options);
  /// What the dispatcher operators do.
  void run_operator(Operation operation);
  /// Throws unless this rank can run it, and fills in the default timeout.
  void prepare(Operation& operation) const;
  /// For a dry run: a prepared operation that reaches no other rank, and the Work that stands for
  /// it.
  void run_alone(const Operation& operation);
  Work stand_in();
  Work watch(c10::Stream stream, std::string label);

  std::vector<std::string> exchange(const std::string& purpose, const std::string& value);
  /// Rendezvous::excuse, with no word about failures.
  void excuse(const std::string& reason) noexcept;
  std::string next_split_key();

  void check() const;
  void close();
  /// Closes whatever graphs still live. In a hurry it gives stuck work 2 s, not the timeout.
  void shut_down(bool in_a_hurry);

 private:
  static constexpr const char* only_watches =
      "This communicator only watches a process group. Call torch.distributed for that.";

  /// A group and its sub-groups. A step that goes on after an abort in one would feed rubbish to
  /// the others, so they fail together.
  struct Family {
    std::mutex mutex;
    std::vector<std::shared_ptr<Health>> members;
  };

  std::optional<std::string> poll() override;
  RollCall listen() override;
  void say(const LastWord& word) override;
  void abort() override;
  std::optional<std::chrono::milliseconds> stock_timeout() override { return backend_->timeout(); }

  void set_up();
  /// Throws CollectiveError if a peer has died or failed, for as long as there is no watchdog.
  void check_peers() const;
  std::vector<std::shared_ptr<Health>> relatives() const;
  void drain(bool in_a_hurry);

  std::shared_ptr<Site> add_site(const Operation& operation, bool captured) const;
  std::shared_ptr<GraphHold> hold_for_graph(const Operation& operation) const;
  /// Runs it on the current stream between its marks. Returns the tensors that it went through.
  std::shared_ptr<void> run_marked(const Operation& operation, const Site& site);
  Work run_eagerly(const Operation& operation, const CallOptions& options);
  Work capture(const Operation& operation, c10::Stream origin, const CallOptions& options);

  const int64_t id_;
  const CommunicatorOptions options_;
  const std::shared_ptr<Health> health_ = std::make_shared<Health>();
  const std::shared_ptr<Family> family_;
  Rendezvous rendezvous_;
  std::shared_ptr<Lanes> lanes_;  // none on the CPU
  std::shared_ptr<int> abort_flag_;
  std::shared_ptr<Journal> journal_;
  std::shared_ptr<CompletionSource> completions_;
  at::Tensor barrier_token_;
  std::unique_ptr<Backend> backend_;
  std::optional<Lifeline> lifeline_;  // none for a single rank
  std::optional<Peers> peers_;        // nor these
  CallersGraphs callers_graphs_;
  std::mutex issuing_;
  std::atomic<int64_t> splits_ = 0;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> said_farewell_ = false;
  std::optional<Watchdog> watchdog_;  // last, since its threads use the rest
};

}  // namespace stepgraph
