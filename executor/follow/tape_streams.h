// A tape holds the work of all streams in the order in which it was issued, and runs on one. The
// step's events and waits happen at once, and so come too early. This puts them right afterwards.
#pragma once

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include <c10/core/Storage.h>
#include <c10/cuda/CUDAStream.h>

namespace stepgraph {

class TapeStreams {
 public:
  using Stream = c10::cuda::CUDAStream;

  bool empty() const { return streams_.empty(); }

  /// It has work on the tape, or has waited for an event while the tape had some.
  void add(Stream stream);
  /// `owner` keeps the event alive.
  void add(cudaEvent_t event, Stream recorded_on, std::shared_ptr<void> owner);

  void before_run(Stream on) const;
  /// `kept` are the storages that the run has allocated on that stream.
  void after_run(Stream on, std::span<const c10::Storage> kept) const;

 private:
  struct Record {
    Stream stream;
    std::shared_ptr<void> owner;
  };

  std::vector<Stream> streams_;
  std::unordered_map<cudaEvent_t, Record> events_;
};

}  // namespace stepgraph
