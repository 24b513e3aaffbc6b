#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/support/error.h"
#include "stepgraph/support/numbers.h"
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

// Each class then counts the same in all, and a row's weight is 1 on average.
std::vector<double> balanced_weights(const Dataset& dataset) {
  const at::Tensor counts = at::zeros({dataset.layout().target->classes.value_or(1)}, at::kDouble);
  dataset.read(Split::train, dataset.columns(Split::train).size() - 1,
               [&](const at::Tensor& labels) {
                 counts.add_(labels.flatten().to(at::kLong).bincount({}, counts.numel()));
               });
  const at::Tensor weights = at::where(counts.gt(0), counts.sum() / counts.gt(0).sum() / counts, 1);
  return {weights.const_data_ptr<double>(), weights.const_data_ptr<double>() + weights.numel()};
}

}  // namespace

StepFile fitted_to(StepFile file, const Dataset& dataset, int ranks) {
  TrainSpec& train = file.train;
  const int64_t epoch =
      ceil_div(ceil_div(dataset.rows(Split::train), file.data.batch * ranks), train.accumulate);
  if (train.epochs) train.steps = *train.epochs * epoch;
  if (file.optimizer && file.optimizer->schedule.steps == 0)
    file.optimizer->schedule.steps = train.steps;
  if (train.patience && train.validate_every == 0) train.validate_every = epoch;
  if (file.loss && file.loss->balanced && dataset.layout().target &&
      dataset.layout().target->classes)
    file.loss->class_weights = balanced_weights(dataset);
  return file;
}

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
