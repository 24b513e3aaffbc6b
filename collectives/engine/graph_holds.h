#pragma once

#include <atomic>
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

}  // namespace stepgraph
