#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/trainer/data/field.h"
#include "stepgraph/trainer/data/row_order.h"
#include "stepgraph/trainer/data/row_selection.h"
#include "stepgraph/trainer/stepfile/data_spec.h"

namespace stepgraph {

/// Host tensors of one type that follow each other along their first dimension.
using Column = std::vector<at::Tensor>;

/// The rows that a `data` section describes.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual const BatchLayout& layout() const = 0;
  int64_t rows(Split split) const { return starts(split).rows; }

  /// What reading has filled in or left out, as sentences for the user.
  virtual std::vector<std::string> notes() const { return {}; }

  /// Throws InputError, naming the file, line and column, for a label of `classes` or more.
  virtual void check_labels(int64_t classes) const = 0;

  /// What a split's rows are taken from, in the types of the files. It may be larger than memory.
  virtual std::vector<Column> columns(Split split) const = 0;
  /// Which entries of those columns are the split's.
  virtual RowSelection selection(Split /*split*/) const { return {}; }
  /// What the held-out rows were drawn from. Nothing if they are the last ones, or none.
  virtual std::optional<uint64_t> split_seed() const { return std::nullopt; }
  /// Where the rows start among the split's entries.
  virtual RowStarts starts(Split split) const = 0;
  /// How many entries of a column a row takes.
  virtual int64_t span() const { return 1; }
  /// The fields of the layout, from what some rows took of each column.
  virtual std::vector<at::Tensor> convert(std::vector<at::Tensor> taken) const = 0;

  /// Hands over the split's entries of one column in order, in contiguous pieces of a few MiB. Of
  /// more than `most_pieces`, it takes that many, evenly spread.
  void read(Split split, size_t column, const std::function<void(const at::Tensor&)>& take,
            int64_t most_pieces = INT64_MAX) const;
  /// The CRC-32C of what `read` gives, following `before`.
  uint32_t checksum(Split split, size_t column, uint32_t before,
                    int64_t most_pieces = INT64_MAX) const;

  /// The split's entries of each column, in one piece.
  std::vector<at::Tensor> stored(Split split, c10::Device device = c10::kCPU) const;
  /// The rows at `starts`: a new tensor for each field, on the device of `stored`.
  std::vector<at::Tensor> gather(const std::vector<at::Tensor>& stored,
                                 const at::Tensor& starts) const;
};

/// Reads and checks the data on the host. It leaves torch's default generators alone.
std::shared_ptr<Dataset> load_dataset(const DataSpec& spec, TargetKind target, uint64_t seed,
                                      int ranks);

/// One rank's share of a batch.
struct Batch {
  /// Contiguous, on the feed's device, in the order of BatchLayout. Never empty: a rank whose share
  /// is no rows gets one row as a stand-in, which the caller gives no weight. They stay valid
  /// while held. Do not write to them: the same ones may be handed out again.
  std::vector<at::Tensor> tensors;
  int64_t rows = 0;        ///< real rows on this rank
  int64_t total_rows = 0;  ///< on all ranks together
};

struct FeedOptions {
  Split split = Split::train;
  int64_t batch = 0;    ///< rows for each rank
  bool shuffle = true;  ///< the validation split is always read in order
  uint64_t seed = 0;    ///< the same on all ranks
  int rank = 0;
  int ranks = 1;
  at::Device device = at::kCPU;
  int64_t accumulate = 1;  ///< batches in a step
  DataSpec::Place keep_on = DataSpec::Place::automatic;
};

}  // namespace stepgraph
