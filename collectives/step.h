// What a compiler needs of the collectives in a step.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/collectives/engine/graph_holds.h"
#include "stepgraph/collectives/watchdog/journal.h"
#include "stepgraph/collectives/watchdog/watchdog.h"

namespace stepgraph {

class RevocableGraph;

/// While it lives, this thread's collectives go through the dispatcher, where a recorder sees them,
/// and reach no other rank. So ranks that disagree cannot hang before they have compared.
class DryRun {
 public:
  struct Use {
    std::shared_ptr<Communicator> communicator;
    std::vector<at::Tensor> replicated;  ///< what has to be equal on all of its ranks
    /// What has run: the whole group's collectives, and by peer the sends and the receives.
    std::vector<std::string> collectives;
    std::map<int, std::vector<std::string>> sends;
    std::map<int, std::vector<std::string>> receives;
    /// Each one's place among all of the run's, with the peer of a send or a receive, or else -1.
    std::vector<std::pair<int, int>> turns;
    int64_t bytes = 0;
    /// Whether its ranks compile together. If not, the step only stops when it fails.
    bool takes_part = false;
  };
  using Uses = std::map<int64_t, Use>;  ///< by the communicator's id

  /// `uses` gets all that is noted, and outlives this.
  explicit DryRun(Uses& uses);
  ~DryRun();
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;

  static DryRun* current();

  const Uses& uses() const { return uses_; }
  Use& use(int64_t communicator);
  void note(int64_t communicator, const Operation& operation);

 private:
  Uses& uses_;
  DryRun* outer_;
  int turn_ = 0;
};

/// The collectives of one compiled step. Drop it after the step's graph.
class StepCollectives {
 public:
  using Journals = std::vector<std::shared_ptr<Journal>>;

  StepCollectives() = default;
  explicit StepCollectives(const DryRun::Uses& uses);

  bool empty() const { return communicators_.empty(); }
  bool has_stock_groups() const;
  /// Of all its collectives together.
  int64_t bytes() const { return bytes_; }
  /// Whether one of its communicators has timing on.
  bool timing() const;
  /// Null if it is empty.
  const std::shared_ptr<const Journals>& journals() const { return journals_; }

  /// Those in which it has a collective and other ranks.
  const std::vector<std::shared_ptr<Communicator>>& shared() const { return shared_; }
  /// Fails its communicators, since this rank will not wait for the step any longer.
  void give_up() const;

  /// For capturing the step, or for running it on the CPU as the step with this `number`.
  StepScope scope(int64_t number = 0, std::shared_ptr<ReportList> reports = nullptr) {
    return {holds_, number, std::move(reports)};
  }

  /// Lets a stock group destroy the graph when it ends.
  void note_graph(const std::weak_ptr<RevocableGraph>& graph) const;

  /// Throws CollectiveError if a communicator has failed or is closed.
  void check() const;

  /// Call it before each launch of the graph. `reports`, if given, gets that replay's collectives.
  void before_launch(const std::shared_ptr<ReportList>& reports);
  /// Puts a replay under the watchdogs. It makes no CUDA call.
  void watch(const std::shared_ptr<const Marker>& end, int64_t step) const;

 private:
  std::vector<std::shared_ptr<Communicator>> communicators_;
  std::vector<std::shared_ptr<Communicator>> shared_;
  std::shared_ptr<const Journals> journals_;
  std::vector<std::shared_ptr<GraphHold>> holds_;
  int64_t bytes_ = 0;
  int64_t launches_ = 0;
};

}  // namespace stepgraph
