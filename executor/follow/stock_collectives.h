// The operator that stands for a collective of torch.distributed on a tape and in a plan.
#pragma once

#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/torch_compat/distributed.h"

namespace stepgraph {

using own_calls::stock_collective_op;

/// Runs it as that operator, where a follower sees it. Without a name it only takes its tensors.
void call_as_operator(const StockCollective& collective);

/// While it lives, that operator reaches no other rank from this thread. What it would receive is
/// made of this rank's own values.
class StockDryRun {
 public:
  StockDryRun();
  ~StockDryRun();
  StockDryRun(const StockDryRun&) = delete;
  StockDryRun& operator=(const StockDryRun&) = delete;

  static bool active();

 private:
  bool was_dry_;
};

}  // namespace stepgraph
