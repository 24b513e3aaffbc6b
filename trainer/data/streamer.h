#pragma once

#include <array>
#include <functional>
#include <future>

#include <c10/core/thread_pool.h>

#include "stepgraph/support/cuda.h"
#include "stepgraph/trainer/data/host_rows.h"

namespace stepgraph {

/// The rows of some batches on this rank, end to end. They are fetched together, which spreads the
/// cost of the launches.
struct Chunk {
  std::vector<int64_t> starts;
  std::vector<int64_t> sizes;  ///< with stand-ins
  std::vector<Share> shares;

  /// Takes this rank's share of a batch.
  void add(std::span<const int64_t> batch, const FeedOptions& options);

  /// `fields` hold the rows at `starts`.
  std::vector<Batch> batches_of(const std::vector<at::Tensor>& fields) const;
};

/// Brings chunks from the host. While the steps use one, a copy stream uploads the next, threads
/// fill a pinned buffer with the one after that, and another draws the rows of a fourth.
class Streamer {
 public:
  /// `draw` runs on one of those, and gives chunks of at most `most_rows`.
  Streamer(const HostRows& source, int64_t most_rows, at::Device device,
           std::function<Chunk()> draw);
  ~Streamer();
  Streamer(const Streamer&) = delete;
  Streamer& operator=(const Streamer&) = delete;

  /// The next chunk, with a new tensor for each column that is ready on the current stream.
  std::pair<Chunk, std::vector<at::Tensor>> next();

 private:
  struct Slot {
    Chunk chunk;
    std::vector<at::Tensor> on_host;
    std::vector<at::Tensor> on_device;  // the same, on the CPU
    CudaEvent uploaded;
    CudaEvent taken;
  };

  void start_filling(Slot& slot);
  void upload(Slot& slot);

  const HostRows& source_;
  at::Device device_;
  std::function<Chunk()> draw_;
  CudaStream copy_stream_;
  std::array<Slot, 2> slots_;
  size_t turn_ = 0;
  std::future<Chunk> drawn_;
  std::vector<std::future<void>> fills_;
  c10::ThreadPool pool_;  // last, so that its threads end first
};

}  // namespace stepgraph
