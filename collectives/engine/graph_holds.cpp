#include "stepgraph/collectives/engine/graph_holds.h"

#include <utility>

namespace stepgraph {

CallersGraphs::~CallersGraphs() {
  if (sweep()) return;
  static auto* left_for_good = new std::list<std::shared_ptr<GraphHold>>();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  left_for_good->splice(left_for_good->end(), holds_);
}

void CallersGraphs::add(std::shared_ptr<GraphHold> hold) {
  const std::scoped_lock lock(mutex_);
  holds_.push_back(std::move(hold));
}

bool CallersGraphs::sweep() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(holds_, [](const auto& hold) { return hold->gone->load(); });
  return holds_.empty();
}

}  // namespace stepgraph
