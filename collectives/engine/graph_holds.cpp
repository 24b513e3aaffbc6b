#include "stepgraph/collectives/engine/graph_holds.h"

#include <utility>

namespace stepgraph {
namespace {

thread_local StepScope* current_scope = nullptr;
auto* const left_for_good = new std::list<std::shared_ptr<GraphHold>>();

}  // namespace

CallersGraphs::~CallersGraphs() {
  if (sweep()) return;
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

StepScope::StepScope(std::vector<std::shared_ptr<GraphHold>>& holds, int64_t number,
                     std::shared_ptr<ReportList> reports)
    : holds_(holds),
      number_(number),
      reports_(std::move(reports)),
      outer_(std::exchange(current_scope, this)) {}

StepScope::~StepScope() {
  current_scope = outer_;
}

StepScope* StepScope::current() {
  return current_scope;
}

}  // namespace stepgraph
