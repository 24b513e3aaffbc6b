#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "stepgraph/trainer/data/streamer.h"

namespace stepgraph {

/// Hands out batches pass after pass, on the current stream. The ranks share out the rows that one
/// rank would draw at `ranks` times the batch. It waits for the GPU only when it streams, and is
/// then far ahead of it.
class Feed {
 public:
  Feed(std::shared_ptr<Dataset> dataset, const FeedOptions& options);
  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;

  Batch next();

  /// A batch of each `total_rows` that `next` can give, the largest first. It draws nothing.
  std::vector<Batch> examples() const;

  int64_t batches_per_pass() const { return order_.batches_per_pass(); }
  /// Whether the rows stay on the host, and travel a few batches at a time.
  bool streams() const { return streamer_.has_value(); }

  /// The rows, on all ranks together, of a step that starts with the next batch.
  int64_t next_step_rows() const;
  /// All that `next_step_rows` can be, the largest first.
  std::vector<int64_t> step_sizes() const;

  /// Where the next batch starts.
  DataPosition position() const { return position_; }
  /// Goes on from there, or from the last place before it at which a step starts.
  void seek(DataPosition position);

 private:
  void start();
  Chunk draw();
  std::vector<Batch> gather(const Chunk& wanted) const;
  void take_chunk();
  // Where all batches are alike, a step may run on into the next pass.
  bool is_uniform() const { return order_.repeats() || order_.samples(); }
  int64_t full_step() const;

  std::shared_ptr<Dataset> dataset_;
  FeedOptions options_;
  RowOrder order_;  // ahead of `position_` by the chunks that are drawn
  int64_t rows_;
  HostRows host_;
  bool streams_ = false;
  std::vector<at::Tensor> stored_;  // on the device, unless the rows are taken from `host_`
  std::optional<Batch> only_batch_;
  DataPosition position_;

  int64_t chunk_batches_ = 0;
  Chunk chunk_;
  std::vector<Batch> batches_;
  size_t handed_out_ = 0;
  cudaStream_t gathered_on_ = nullptr;
  std::optional<Streamer> streamer_;  // last, since its thread uses the rest
};

}  // namespace stepgraph
