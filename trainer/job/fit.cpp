#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/trainer/job/job.h"

namespace stepgraph {
namespace {

void check_batch(const RowNeeds& needs, Split split, int64_t rows, int ranks) {
  if (needs.two_in_training && split == Split::train && rows / ranks < 2) {
    throw InputError(*needs.two_in_training,
                     "batch norm cannot train on one row. Choose a `batch` that leaves each rank "
                     "two rows or more, in the last batch of a pass too.");
  }
  if (needs.same_on_all_ranks && rows % ranks != 0) {
    throw InputError(
        *needs.same_on_all_ranks,
        fmt::format("this layer needs as many rows on each of the {} ranks, but the last {} batch "
                    "has {} in all. Change the number of rows or `validation`.",
                    ranks, split == Split::train ? "training" : "held-out", rows));
  }
}

}  // namespace

void check_fit(const StepFile& file, const ModelSummary& model, const Dataset& dataset, int ranks) {
  if (model.classes) dataset.check_labels(*model.classes);
  if (file.optimizer && model.trainable == 0) {
    throw InputError(file.optimizer->where,
                     "the model has no weight that is not frozen, so there is nothing to train. "
                     "Unfreeze a layer, or remove the optimizer.");
  }
  for (const Split split : {Split::train, Split::validation}) {
    if (dataset.rows(split) == 0 || (split == Split::validation && !file.loss)) continue;
    const RowOrder order(dataset.starts(split), file.data.batch * ranks,
                         file.data.shuffle && split == Split::train, file.seed);
    for (const int64_t rows : order.batch_sizes()) check_batch(model.rows, split, rows, ranks);
  }
}

}  // namespace stepgraph
