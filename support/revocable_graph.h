#pragma once

#include <mutex>
#include <utility>

#include "stepgraph/support/cuda.h"
#include "stepgraph/support/error.h"

namespace stepgraph {

/// A graph that any thread can destroy. NCCL neither shuts down nor ends an abort while a graph
/// that captured it lives.
class RevocableGraph {
 public:
  explicit RevocableGraph(CudaGraphExec graph) : graph_(std::move(graph)) {}

  void launch(cudaStream_t stream) {
    const std::scoped_lock lock(mutex_);
    if (!graph_) throw CollectiveError("The step's process group has been destroyed or aborted.");
    check_cuda(cudaGraphLaunch(graph_.get(), stream), "launching the graph");
  }

  /// Launches that are under way run to their end.
  void revoke() {
    const std::scoped_lock lock(mutex_);
    graph_.reset();
  }

 private:
  std::mutex mutex_;
  CudaGraphExec graph_;
};

}  // namespace stepgraph
