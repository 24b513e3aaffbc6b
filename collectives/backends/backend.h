#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include "stepgraph/collectives/common/options.h"
#include "stepgraph/collectives/operations/operation.h"
#include "stepgraph/collectives/rendezvous/rendezvous.h"
#include "stepgraph/support/revocable_graph.h"

namespace stepgraph {

class StockNccl;

/// What moves the data between ranks. All but run() may be called from any thread.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Puts a StagedOperation's plain operation on `stream`. Throws CollectiveError.
  virtual void run(const Operation& operation, c10::Stream stream) = 0;

  /// A failure of work that run() has already returned from.
  virtual std::optional<std::string> async_error() { return std::nullopt; }
  /// Starts to end outstanding work, and returns at once.
  virtual void abort() {}
  /// Puts off the shutdown while the result lives.
  virtual std::shared_ptr<void> hold() { return nullptr; }
  /// In place of that, for a back end whose end is not stepgraph's to put off.
  virtual void note_graph(const std::weak_ptr<RevocableGraph>& /*graph*/) {}
  /// Ends in bounded time.
  virtual void close() {}
  /// For a back end that has a timeout of its own.
  virtual std::optional<std::chrono::milliseconds> timeout() { return std::nullopt; }
};

/// Moves data through the store, and ends each operation before it returns.
std::unique_ptr<Backend> make_cpu_backend(Rendezvous& rendezvous, Rendezvous::GiveUp give_up);

/// Reaches nobody, and fills each result from this rank's own values. For one rank that is the
/// right result. For more it is a stand-in with the right shape and plausible values.
void run_locally(const Operation& operation, int rank, int ranks);

/// The back end of a single rank. With a `link`, it also keeps the GPU as busy as that would.
std::unique_ptr<Backend> make_local_backend(const std::optional<SimulatedLink>& link,
                                            c10::Device device);

/// `check_peers` throws to end the wait for NCCL to connect the ranks.
std::unique_ptr<Backend> make_nccl_backend(Rendezvous& rendezvous, c10::Device device,
                                           std::chrono::milliseconds timeout,
                                           const std::function<void()>& check_peers);

/// Leaves the launches to torch. So a rank whose collective is captured and one that calls torch
/// itself make the same call of NCCL's, on the same communicator.
std::unique_ptr<Backend> make_stock_backend(StockNccl group);

}  // namespace stepgraph
