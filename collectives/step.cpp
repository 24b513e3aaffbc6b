#include "stepgraph/collectives/step.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "stepgraph/collectives/engine/engine.h"

namespace stepgraph {
namespace {

thread_local DryRun* current_dry_run = nullptr;

}  // namespace

DryRun::DryRun(Uses& uses) : uses_(uses), outer_(std::exchange(current_dry_run, this)) {}

DryRun::~DryRun() {
  current_dry_run = outer_;
}

DryRun* DryRun::current() {
  return current_dry_run;
}

DryRun::Use& DryRun::use(int64_t communicator) {
  return uses_.try_emplace(communicator, Use{Communicator::find(communicator)}).first->second;
}

void DryRun::note(int64_t communicator, const Operation& operation) {
  Use& noted = use(communicator);
  noted.takes_part = true;
  ++turn_;
  noted.bytes += operation.bytes();
  if (std::string signature = operation.signature(); !signature.empty()) {
    noted.collectives.push_back(std::move(signature));
    noted.turns.emplace_back(turn_, -1);
  }
  for (const Transfer& transfer : operation.transfers) {
    if (!is_point_to_point(transfer.kind)) continue;
    auto& by_peer = transfer.kind == OperationKind::send ? noted.sends : noted.receives;
    noted.turns.emplace_back(turn_, transfer.peer);
    by_peer[transfer.peer].push_back(transfer.str(noted.communicator->rank()));
  }
}

StepCollectives::StepCollectives(const DryRun::Uses& uses) {
  if (uses.empty()) return;
  auto journals = std::make_shared<Journals>();
  for (const auto& [id, use] : uses) {
    communicators_.push_back(use.communicator);
    journals->push_back(use.communicator->engine().journal());
    bytes_ += use.bytes;
    if (use.takes_part && use.communicator->size() > 1) shared_.push_back(use.communicator);
  }
  journals_ = std::move(journals);
}

bool StepCollectives::timing() const {
  return std::ranges::any_of(communicators_, &Communicator::timing);
}

void StepCollectives::give_up() const {
  for (const auto& communicator : communicators_) {
    if (communicator->size() == 1) continue;
    const Engine& engine = communicator->engine();
    engine.health()->raise(fmt::format("Rank {} left by an exception while a step was stuck.",
                                       engine.membership().own_world_rank()));
  }
}

bool StepCollectives::has_stock_groups() const {
  return std::ranges::any_of(communicators_,
                             [](const auto& each) { return each->engine().is_stock(); });
}

void StepCollectives::note_graph(const std::weak_ptr<RevocableGraph>& graph) const {
  for (const auto& communicator : communicators_)
    communicator->engine().backend().note_graph(graph);
}

void StepCollectives::check() const {
  for (const auto& communicator : communicators_) communicator->check();
}

void StepCollectives::before_launch(const std::shared_ptr<ReportList>& reports) {
  if (reports) {
    for (const auto& hold : holds_) hold->journal->collect(*hold->site, launches_, reports);
  }
  ++launches_;
}

void StepCollectives::watch(const std::shared_ptr<const Marker>& end, int64_t step) const {
  for (const auto& communicator : communicators_) {
    communicator->engine().watchdog().watch({.marker = end, .step = step});
  }
}

}  // namespace stepgraph
