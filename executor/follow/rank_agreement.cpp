#include "stepgraph/executor/follow/rank_agreement.h"

#include <algorithm>

#include <c10/util/ScopeExit.h>

#include "stepgraph/collectives/engine/engine.h"
#include "stepgraph/executor/compiler/step_runs.h"
#include "stepgraph/executor/follow/stock_collectives.h"
#include "stepgraph/support/error.h"

namespace stepgraph {

void RankAgreement::begin(bool will_compare) {
  if (will_compare) withdraw_excuses();
  agreed_.clear();
  dry_run_.emplace(noted_);
  is_noting_ = will_compare;
}

void RankAgreement::note(const KnownCall& call) {
  if (!is_noting_ || !call.facts->is_collective || call.facts->name == stock_collective_op) return;
  call.was_taped = true;  // so that it is not forgotten
  collectives_.push_back(&call);
}

bool RankAgreement::compare(const std::vector<at::Tensor>& replicated, c10::Device device,
                            bool is_last_call) {
  if (std::ranges::none_of(noted_, [](const auto& entry) { return entry.second.takes_part; })) {
    const std::shared_ptr<Communicator> oldest = Communicator::oldest_own();
    if (oldest && !is_last_call) return false;
    if (oldest && !replicated.empty()) dry_run_->use(oldest->id()).takes_part = true;
  }
  is_noting_ = false;
  DryRun::Uses uses = std::exchange(noted_, {});
  replicas_.choose(uses, replicated);
  try {
    compare_collectives(uses, {}, {});
  } catch (const CompileError& error) {
    throw CompileError(std::string(error.what()) +
                       " If a size comes from an earlier collective, leave the example out.");
  }
  agreed_ = std::move(uses);
  if (collectives_.empty()) return true;

  // NCCL connects on first use, and that should not be in a capture.
  dry_run_.reset();
  const auto dry_again = c10::make_scope_exit([&] { dry_run_.emplace(noted_); });
  const OnCompileStream on_compile_stream(device);
  for (const KnownCall* call : collectives_)
    rehearse_collectives(call->alone(), {.device = device});
  return true;
}

void RankAgreement::end() {
  is_noting_ = false;
  dry_run_.reset();
  noted_.clear();
  collectives_.clear();
}

void RankAgreement::start_from_first_rank() {
  DryRun::Uses uses = std::exchange(agreed_, {});
  confirm_compiled(uses);
  replicas_.start_from_first_rank(uses);
}

}  // namespace stepgraph
