#include <atomic>
#include <mutex>
#include <vector>

#include "stepgraph/collectives/backends/backend.h"
#include "stepgraph/collectives/watchdog/waiting.h"
#include "stepgraph/torch_compat/distributed.h"

namespace stepgraph {
namespace {

constexpr std::chrono::seconds time_for_a_launch(1);
constexpr std::chrono::seconds time_for_an_abort(5);

// Torch holds its communicator's lock until an abort has ended, and that takes until the graphs are
// gone. So they go at once, or the user's next collective would wait for ever.
class StockBackend final : public Backend {
 public:
  explicit StockBackend(StockNccl group) : group_(std::move(group)) {}

  void run(const Operation& operation, c10::Stream /*stream*/) override {
    const std::scoped_lock lock(*launching_);
    if (has_ended_) throw CollectiveError("The process group has been destroyed or aborted.");
    operation.stock->issue().wait();
  }

  void note_graph(const std::weak_ptr<RevocableGraph>& graph) override {
    const std::scoped_lock lock(mutex_);
    std::erase_if(graphs_, [](const auto& each) { return each.expired(); });
    graphs_.push_back(graph);
    if (has_ended_) revoke(std::exchange(graphs_, {}));
  }

  // On two threads, since destroying a graph may block behind the stuck kernel.
  void abort() override {
    const std::scoped_lock lock(mutex_);
    if (has_ended_.exchange(true)) return;
    aborting_.emplace([group = *group_, launching = launching_] {
      if (launching->try_lock_for(time_for_a_launch)) launching->unlock();
      group.abort();
    });
    revoking_.emplace([graphs = std::exchange(graphs_, {})] { revoke(graphs); });
  }

  void close() override {
    std::optional<StockNccl> last;
    std::unique_lock lock(mutex_);
    has_ended_ = true;
    last.swap(group_);
    const Graphs graphs = std::exchange(graphs_, {});
    lock.unlock();
    revoke(graphs);
    try {
      if (revoking_) revoking_->finish(time_for_an_abort);
      if (aborting_) aborting_->finish(time_for_an_abort);
    } catch (const std::exception&) {
      // Ignore it: torch has given up on the abort, and the failure is known.
    }
  }

  std::optional<std::chrono::milliseconds> timeout() override {
    const std::scoped_lock lock(mutex_);
    return group_ ? std::optional(group_->timeout()) : std::nullopt;
  }

 private:
  using Graphs = std::vector<std::weak_ptr<RevocableGraph>>;

  static void revoke(const Graphs& graphs) {
    for (const auto& each : graphs) {
      if (const std::shared_ptr<RevocableGraph> graph = each.lock()) graph->revoke();
    }
  }

  const std::shared_ptr<std::timed_mutex> launching_ = std::make_shared<std::timed_mutex>();
  std::atomic<bool> has_ended_ = false;
  std::mutex mutex_;
  std::optional<StockNccl> group_;
  Graphs graphs_;
  std::optional<HelperThread> aborting_;
  std::optional<HelperThread> revoking_;
};

}  // namespace

std::unique_ptr<Backend> make_stock_backend(StockNccl group) {
  return std::make_unique<StockBackend>(std::move(group));
}

}  // namespace stepgraph
