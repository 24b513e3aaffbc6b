// Brings data into the form that a trained model knows. The data set that is passed stays as it is.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stepgraph/trainer/data/dataset.h"

namespace stepgraph {

struct Arranged {
  std::shared_ptr<Dataset> dataset;
  /// For each input, the place that it had. Empty if none has moved.
  std::vector<size_t> input_order;
  std::vector<std::string> notes;
};

/// Puts the columns, the target's columns and the arrays in the order that their names have in
/// `trained`. If `strict`, names that leave that order in doubt are an InputError at `where`.
/// Otherwise the unknown ones fill the places that are left. A table takes the encoding and the
/// classes of `trained`.
Arranged arrange_like(std::shared_ptr<Dataset> dataset, const BatchLayout& trained, bool strict,
                      const Location& where);

/// Labels such as 1 to 3 stand for themselves if the model's `outputs` have room for that. If those
/// have room only for the different ones, these become the classes.
std::shared_ptr<Dataset> with_labels_for(std::shared_ptr<Dataset> dataset,
                                         const std::function<int64_t()>& outputs);

/// Holds out the rows that `seed` draws, or without one the last.
std::shared_ptr<Dataset> with_split(std::shared_ptr<Dataset> dataset, std::optional<uint64_t> seed);

}  // namespace stepgraph
