#pragma once

#include <optional>

#include "stepgraph/trainer/cli/train/record.h"

namespace stepgraph::cli {

struct Outcome {
  double seconds = 0;  ///< without validation
  checkpoint::Scores scores;
  std::optional<Evaluation> evaluation;
  std::optional<GuardReport> guard;
  bool interrupted = false;
  bool stopped_early = false;  ///< by train.patience
};

/// Trains up to step `steps`, with validation and checkpoints. `scores` are those of the steps
/// before, and `record` is null under `--no-save`.
Outcome train(Executor& executor, const Console& console, int64_t steps,
              const checkpoint::Scores& scores, Record* record);

}  // namespace stepgraph::cli
