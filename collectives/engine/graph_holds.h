// What keeps a captured collective alive: in a graph of the caller's own, or in a compiled step.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "stepgraph/collectives/watchdog/journal.h"

namespace stepgraph {

/// What one collective in a graph needs for as long as that graph lives: its site, its tensors, the
/// marks' memory and NCCL, which cannot shut down before then.
struct GraphHold {
  GraphHold(std::shared_ptr<Journal> journal, std::shared_ptr<Site> site)
      : journal(std::move(journal)), site(std::move(site)) {}
  ~GraphHold() { journal->forget(*site); }
  GraphHold(const GraphHold&) = delete;
  GraphHold& operator=(const GraphHold&) = delete;

  std::shared_ptr<Journal> journal;
  std::shared_ptr<Site> site;
  std::vector<std::shared_ptr<void>> kept;
  std::shared_ptr<const std::atomic<bool>> gone;  ///< only for a graph of the caller's own
};

/// The holds of the graphs that callers have captured themselves.
class CallersGraphs {
 public:
  CallersGraphs() = default;
  /// Leaves for good what a graph that still lives holds.
  ~CallersGraphs();

  void add(std::shared_ptr<GraphHold> hold);
  /// Drops the holds of graphs that are gone. Returns whether that was all.
  bool sweep();

 private:
  std::mutex mutex_;
  std::list<std::shared_ptr<GraphHold>> holds_;
};

/// While it lives, the collectives that this thread calls as operators are those of one compiled
/// step, which is being captured or run on the CPU. `holds` gets what its graph has to keep alive.
class StepScope {
 public:
  StepScope(std::vector<std::shared_ptr<GraphHold>>& holds, int64_t number,
            std::shared_ptr<ReportList> reports);
  ~StepScope();
  StepScope(const StepScope&) = delete;
  StepScope& operator=(const StepScope&) = delete;

  static StepScope* current();

  int64_t number() const { return number_; }
  const std::shared_ptr<ReportList>& reports() const { return reports_; }
  void keep(std::shared_ptr<GraphHold> hold) { holds_.push_back(std::move(hold)); }

 private:
  std::vector<std::shared_ptr<GraphHold>>& holds_;
  int64_t number_;
  std::shared_ptr<ReportList> reports_;
  StepScope* outer_;
};

}  // namespace stepgraph
