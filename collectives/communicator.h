// A group of ranks, and the collectives among them, eager or in a graph. All ranks make the same
// calls in the same order. No wait is endless: a rank that stalls or dies becomes a CollectiveError
// on the others.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/collectives/coalesced.h"
#include "stepgraph/collectives/common/busy.h"
#include "stepgraph/collectives/common/membership.h"
#include "stepgraph/collectives/common/options.h"
#include "stepgraph/collectives/common/reduction.h"
#include "stepgraph/collectives/engine/work.h"

namespace stepgraph {

class Backend;
class Engine;

/// A group of ranks. All of them make their communicators, and call their collectives, in the same
/// order. After a failure every call throws CollectiveError.
///
/// A collective runs on stream(), beside the current stream, and keeps its tensors alive until it
/// ends. Use its results only after Work::wait. All of this holds inside a capture too.
class Communicator {
 public:
  /// Joins the ranks that a launcher started, or makes one rank if there are none.
  static std::shared_ptr<Communicator> from_environment(const CommunicatorOptions& options = {});
  static std::shared_ptr<Communicator> connect(const Membership& membership,
                                               const CommunicatorOptions& options = {});
  /// The communicator with this id(). Throws CollectiveError if it is gone.
  static std::shared_ptr<Communicator> find(int64_t id);
  /// Those of this process, oldest first.
  static std::vector<std::shared_ptr<Communicator>> all();
  /// The oldest that is open, and does more than watch a stock group. Null if there is none.
  static std::shared_ptr<Communicator> oldest_own();

  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int64_t id() const;
  int rank() const;
  int size() const;
  /// Whether there are other ranks, real or simulated.
  bool has_peers() const;
  c10::Device device() const;
  c10::Stream stream() const;

  // In place, on one tensor or a list.
  Work all_reduce(at::TensorList tensors, Reduction reduction = Reduction::sum,
                  const CallOptions& options = {});
  /// Changes only the root's tensors.
  Work reduce(at::TensorList tensors, int root, Reduction reduction = Reduction::sum,
              const CallOptions& options = {});
  Work broadcast(at::TensorList tensors, int root, const CallOptions& options = {});

  // The ranks' parts are equal runs of elements, in rank order.
  Work all_gather(const at::Tensor& output, const at::Tensor& input,
                  const CallOptions& options = {});
  Work reduce_scatter(const at::Tensor& output, const at::Tensor& input,
                      Reduction reduction = Reduction::sum, const CallOptions& options = {});
  Work all_to_all(const at::Tensor& output, const at::Tensor& input,
                  const CallOptions& options = {});

  /// A send may wait for its receive. Ranks that send to each other use one Coalesced group.
  Work send(const at::Tensor& tensor, int peer, const CallOptions& options = {});
  Work receive(const at::Tensor& tensor, int peer, const CallOptions& options = {});

  /// Ends once every rank has reached it.
  Work barrier(const CallOptions& options = {});
  Work run(const Coalesced& group, const CallOptions& options = {});

  /// Every rank's `value`, in rank order. Blocks the host, and uses no GPU.
  std::vector<std::string> exchange(const std::string& value);

  /// All ranks call this. Those of one `color` form a sub-group, in their order here, and a
  /// negative one gets null. When a group fails, so do its sub-groups and its parent.
  std::shared_ptr<Communicator> split(int color);

  /// Puts what `stream` holds now under the timeout. Call it after launching a graph that holds
  /// collectives. An error names the work by `label`, such as "step 5".
  Work watch(c10::Stream stream, std::string label = "a watched graph");

  /// Until the result is destroyed, the other ranks wait for this one without a timeout.
  [[nodiscard]] static Busy busy(std::string work) { return Busy(std::move(work)); }

  // Safe from any thread at any time.
  void enable_timing();
  void disable_timing();
  bool timing() const;
  /// Runs `hook` once for each collective that ends from now on, and for a captured one after each
  /// replay. It turns timing on.
  void on_complete(Hook hook);

  /// Throws CollectiveError if the communicator has failed or is closed.
  void check() const;

  /// Waits, within the timeout, for outstanding work and hooks, and then leaves the group. Throws
  /// CollectiveError, and stays open, while a graph of the caller's own holds its collectives.
  void close();

  /// For the rest of stepgraph.
  Engine& engine() const { return *engine_; }

 private:
  friend class StockGroups;

  explicit Communicator(std::unique_ptr<Engine> engine);
  static std::shared_ptr<Communicator> join(const Membership& membership,
                                            const CommunicatorOptions& options,
                                            const Engine* parent, std::unique_ptr<Backend> stock);

  std::unique_ptr<Engine> engine_;
};

}  // namespace stepgraph
