#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/trainer/job/job.h"

namespace stepgraph {
namespace {

void check_batch(const Traits& traits, Split split, int64_t rows, int ranks) {
  if (traits.needs_two_rows_in_training && split == Split::train && rows / ranks < 2) {
    throw InputError(*traits.needs_two_rows_in_training,
                     "batch norm cannot train on one row. Choose a `batch` that leaves each rank "
                     "two rows or more, in the last batch of a pass too.");
  }
  if (traits.needs_same_rows_on_all_ranks && rows % ranks != 0) {
    throw InputError(
        *traits.needs_same_rows_on_all_ranks,
        fmt::format("this layer needs as many rows on each of the {} ranks, but the last {} batch "
                    "has {} in all. Change the number of rows or `validation`.",
                    ranks, split == Split::train ? "training" : "held-out", rows));
  }
}

}  // namespace

void check_fit(const StepFile& file, const ModelSummary& model, const Dataset& dataset, int ranks) {
  if (model.classes) dataset.check_labels(*model.classes);
  for (const Split split : {Split::train, Split::validation}) {
    if (dataset.rows(split) == 0 || (split == Split::validation && !file.loss)) continue;
    const RowOrder order(dataset.starts(split), file.data.batch * ranks,
                         file.data.shuffle && split == Split::train, file.seed);
    for (const int64_t rows : order.batch_sizes()) check_batch(model.traits, split, rows, ranks);
  }
}

}  // namespace stepgraph
