// Runs a step's host code on every call, and turns its tensor work into graphs. A call of an
// operator that is known is answered at once and waits on the tape. The tape runs when the host
// needs a value or a pointer, and at the end. Whatever is not understood runs eagerly at its turn,
// so it costs time and never changes a result.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <c10/cuda/CUDAStream.h>

#include "stepgraph/executor/common/stats.h"
#include "stepgraph/executor/follow/condition.h"
#include "stepgraph/executor/follow/host_work.h"
#include "stepgraph/executor/follow/rank_agreement.h"
#include "stepgraph/executor/follow/rehearsal.h"
#include "stepgraph/executor/follow/segment_cache.h"
#include "stepgraph/executor/follow/stock_calls.h"
#include "stepgraph/executor/follow/tape.h"
#include "stepgraph/executor/follow/tape_streams.h"
#include "stepgraph/executor/launch/recovery.h"
#include "stepgraph/executor/launch/replay.h"
#include "stepgraph/graphs/record/storage_map.h"
#include "stepgraph/support/host_hooks.h"

namespace stepgraph {

class Part;

class Follower {
 public:
  /// Without `hears_of_generators`, nothing calls `before_generator`, so a draw on the CPU ends its
  /// graph.
  Follower(CompileOptions options, bool hears_of_generators);

  /// Runs `step` once. The next call is expected to have other tensors in place of `arguments`.
  void call(const std::function<void()>& step, std::span<const at::Tensor> arguments);
  /// Runs `call`, which calls this, and returns a handle on all that it launched.
  Replay with_handle(const std::function<std::vector<at::Tensor>()>& call);

  /// The calls in between are not counted, and what they wrote to older tensors is then put back.
  /// With `verify_steps`, each graph is compared with eager, and the end returns the reports.
  void begin_rehearsal(int64_t verify_steps);
  std::vector<VerifyReport> end_rehearsal();
  /// All ranks call these together: after a rehearsal's calls until it returns true, and once the
  /// rehearsal has ended.
  bool compare_ranks(bool is_last_call) {
    return agreement_.compare(options_.replicated, device(), is_last_call);
  }
  void start_from_first_rank() { agreement_.start_from_first_rank(); }
  /// Before a write through a pointer.
  void back_up(const at::Tensor& tensor);

  /// The one whose call this thread is in, if any.
  static Follower* current();
  /// Whether this thread can begin a call: it is in no other, and in no capture.
  bool can_call() const;

  // For code that goes past the dispatcher. `what` names it in the reasons.

  /// Runs the tape that has this storage, from any thread.
  static void before_use(const c10::StorageImpl* storage, std::string_view what);
  /// Runs this thread's tape.
  static void before_wait(std::string_view what);
  /// The same on the CPU, where a generator cannot move on without drawing.
  static void before_generator(std::string_view what);
  /// In the child of a fork: its calls run as they come.
  static void stop_in_child();

  /// Gives a tensor's empty storage memory, or takes all that it has, without running the tape. So
  /// that memory can be a temporary. False if the storage has to be resized after all.
  bool allocate_storage(const at::Tensor& tensor);
  bool free_storage(const at::Tensor& tensor);

  /// Whether this stream may record or wait for an event without the tape having run.
  bool can_order(c10::cuda::CUDAStream stream) const;
  /// It has recorded `event`, which `owner` keeps alive, or with none has waited for one.
  void note_order(c10::cuda::CUDAStream stream, cudaEvent_t event, std::shared_ptr<void> owner);
  /// The current stream is about to be used. False if the step is capturing it.
  bool enter_stream();
  StockCalls& stock_calls() { return stock_; }

  /// Lets a host language give up its own lock while a thread waits for another's tape.
  static void set_while_waiting(void (*run)(const std::function<void()>&));

  Stats stats() const;
  void add_reason(const Reason& reason) { stats_.add(reason); }
  /// Once, after the step has stayed eager for many calls.
  std::optional<std::string> take_warning() { return std::exchange(warning_, std::nullopt); }
  void set_timing(bool on) { timing_ = on; }
  void synchronize();
  /// After a CollectiveError: finds out how far the updates came, and sets the step counts back.
  Damage recover();
  /// Waits, and returns how many calls the weights have had. Throws Error if that is no whole one.
  int64_t whole_steps();
  c10::Device device() const { return cache_->device(); }
  /// Of one of its graphs, oldest first.
  const Plan& plan(size_t graph) const;
  /// The counts and the reasons, and then the plan of each graph or of one.
  std::string explain(std::optional<size_t> graph = {}) const;
  Timeline timeline(size_t graph);
  SegmentCache& cache() { return *cache_; }
  /// The number under which `stepgraph::as_is` runs this function.
  int64_t add_part(AsIsFunction function);

  /// What the last call did.
  struct Course {
    bool was_eager = false;
    bool has_new_calls = false;
    int64_t segments = 0;
    int64_t taped = 0;  ///< calls of operators
    int64_t direct = 0;
    /// Times that tensor work did not simply go on the tape. While a Part is being recorded, the
    /// last has its line.
    int64_t breaks = 0;
    Reason last_break;
    /// Times that the host has read values, or dealt with other ranks. No capture can hold that.
    int64_t waits = 0;
  };
  const Course& course() const { return course_; }

  /// This call does what earlier ones did, with other lifetimes. So it is compiled at once.
  void expect_other_order() { has_parts_ = true; }

  /// An optimizer's update on the tape, whose numbers a Part has to renew.
  struct Update {
    size_t settings = 0;  ///< the place of the first among the tape's numbers
    size_t counts = 0;
    std::vector<at::Tensor> steps;  ///< on the host, one for each count. The update has added 1.
    CallHistory::Counts gated;      ///< the same, if a gate stands before it
  };
  size_t next_number() const { return tape_.mark().numbers; }
  void note_update(Update update);
  /// For an update of these.
  UpdateGuard guard_for(at::TensorList parameters);

 private:
  friend class Part;
  friend class PartRecorder;
  friend class StockCalls;
  class CallScope;
  using Stack = std::vector<c10::IValue>;

  static std::unique_lock<std::recursive_mutex> lock_tapes();
  static void while_waiting(const std::function<void()>& wait);
  static void run_waiting_work(std::string_view what, HostHooks::Next next);
  static void before_pointer(const c10::StorageImpl* storage);

  void on_call(Request& request);
  bool take_stream_of_use(Request& request);
  bool take_storage_call(Request& request);
  bool take_uploads(Request& request);
  void run_on_host(Request& request);
  void defer(Request& request, const KnownCall& known, const Description& given);
  void run_read(Request& request, const KnownCall* known, const Description& description);
  std::optional<bool> read_ahead(const at::Tensor& flag, const std::string& what);
  void run_eagerly(Request& request, std::string_view why);
  void run_new(Request& request, const KnownCall* known);
  const KnownCall* learn_on_scratch(const Request& request);
  bool is_on_tape(const Request& request) const;
  void throw_for_bad_index(const Tape::Mark& since);
  void refuse_if_strict(const Request& request, const Reason& reason);
  void track_constants(const Call& call);

  void move_to(c10::Device gpu);
  enum class Flush : uint8_t { plainly, before_new_call, to_throw };
  void flush(Flush how = Flush::plainly);
  void run_tape(Flush how);
  void split(std::string_view what, std::string_view advice);
  void note_break(std::string_view what);
  void stay_eager(const Reason& reason);
  Reason never_recurs(std::string what) const;
  bool expects_nothing_new() const;
  c10::DataPtr allocate(size_t bytes, c10::Allocator& torch);
  void begin_call();
  void start_timing();
  void count_call();

  bool hears_of_generators_;
  bool is_placed_;  // the options name its device, or else it moves to the first GPU that it uses
  CompileOptions options_;
  KnownCalls calls_;
  Tape tape_;
  std::unique_ptr<SegmentCache> cache_;
  ska::flat_hash_map<uint64_t, c10::IValue> answers_;  // of reads of constants
  Stats stats_;
  std::optional<Rehearsal> rehearsal_;
  RankAgreement agreement_;
  at::Tensor gates_;  // once an update has needed them
  CallHistory history_;
  std::pair<Stats, CallHistory> before_rehearsal_;
  int64_t verify_steps_ = 0;
  std::mutex one_call_;
  int64_t call_number_ = 0;
  int64_t eager_in_a_row_ = 0;
  int64_t mostly_eager_in_a_row_ = 0;
  bool has_warned_ = false;
  StockCalls stock_{*this};
  std::optional<std::string> warning_;
  std::atomic<bool> timing_;
  int64_t handles_ = 0;
  std::shared_ptr<ReplayEvents> handle_;  // set while one is wanted

  // Of the call that is under way.
  Course course_;
  std::vector<const c10::StorageImpl*> arguments_;
  std::optional<c10::cuda::CUDAStream> stream_;
  std::optional<c10::cuda::CUDAStream> callers_stream_;
  TapeStreams streams_;  // empty while the tape knows of that one alone
  bool stream_has_run_tape_ = false;
  bool stream_captures_ = false;
  bool has_parts_ = false;
  std::shared_ptr<Part> first_part_;  // the one that the tape began with
  std::exception_ptr refusal_;        // the step may turn it into another exception, or swallow it
  HostWork host_work_;
  StorageMap<bool> constants_;  // only if it is strict

  // For the parts that are being recorded.
  int recorders_ = 0;
  size_t recorded_since_ = 0;   // the entry at which the latest began
  size_t earliest_answer_ = 0;  // the first entry that an answered read depended on
  std::vector<Update> updates_;
  std::vector<Condition> conditions_;
};

}  // namespace stepgraph
