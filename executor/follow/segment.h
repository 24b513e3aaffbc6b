// A segment is a trace that has come before: the calls from one read of the host's to the next.
// The first time, its calls run one by one. When it comes again it becomes a graph, for the
// addresses and the numbers that have stayed the same, and takes the others through the slot.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "stepgraph/executor/common/comparison.h"
#include "stepgraph/executor/compiler/variant.h"
#include "stepgraph/executor/follow/trace.h"
#include "stepgraph/graphs/run/stepwise.h"

namespace stepgraph {

/// What graphs take turns with.
struct SharedMemory {
  /// Large inputs lie apart, so that they can go without the other graphs being captured again.
  at::Tensor& inputs_for(int64_t bytes) { return bytes > most_small ? large_inputs : small_inputs; }

  static constexpr int64_t most_small = int64_t{32} << 20;
  Arena arena;
  at::Tensor small_inputs;
  at::Tensor large_inputs;
};

/// One graph of a trace.
class SegmentGraph {
 public:
  /// `inputs` are places among the externals, in order. It runs nothing that leaves a trace,
  /// and needs no other rank.
  SegmentGraph(const Trace& trace, const TraceArguments& arguments, const std::vector<int>& inputs,
               const std::vector<bool>& varies, CompileOptions options, SharedMemory& memory);

  /// What it needs of SharedMemory for its inputs.
  static int64_t input_bytes(const Trace& trace, const std::vector<int>& inputs);
  int64_t input_bytes() const { return input_bytes(trace_, inputs_); }

  /// Whether it can run on these. A tensor that has replaced one which nobody holds any more is
  /// moved into that one's memory, so that loading a state costs no capture.
  bool fit(const TraceArguments& arguments);

  /// Gives up the shared memory. No launch may be under way.
  void release();
  /// Whether it has that memory, and its collectives reach the other ranks unless there is a
  /// DryRun, or for those of torch.distributed a StockDryRun.
  bool is_ready() const;
  /// Captures it again there.
  void capture(SharedMemory& memory);
  /// The arena that it would need alone.
  Segments needs() const;

  /// Returns the storages of the kept buffers. The generators stand where the stretch starts.
  std::vector<c10::Storage> launch(const TraceArguments& arguments);
  /// Compares launches with the calls run one by one, and leaves no trace.
  VerifyReport verify(const TraceArguments& arguments, int64_t steps, SharedMemory& memory);

  StepContext& context() { return context_; }
  Variant& variant() const { return *variant_; }
  const std::vector<int>& inputs() const { return inputs_; }
  /// Whether a call checks its indices on the host, and so may throw.
  bool may_throw() const { return may_throw_; }

 private:
  struct Fixed {
    int external = 0;
    void* address = nullptr;
    std::shared_ptr<Anchor> anchor;
    const void* anchored_at = nullptr;
    int replacements = 0;
  };
  struct Numbers {
    std::vector<int> places;
    std::vector<int64_t> words;
  };

  void place_inputs(Variant& variant, SharedMemory& memory) const;
  at::Tensor given_input(const TraceArguments& arguments, size_t index) const;
  void take_numbers(const TraceArguments& arguments);
  static bool can_take_place(const Window& window, const Fixed& fixed);

  const Trace& trace_;
  c10::Device device_;
  std::vector<int> inputs_;
  std::vector<int64_t> compared_numbers_;
  std::vector<View> input_views_;
  std::vector<bool> input_is_on_host_;
  std::vector<Fixed> fixed_;
  std::vector<std::pair<int, int64_t>> frozen_;  // numbers, by place
  std::vector<Numbers> numbers_;
  std::vector<int> kept_;
  std::vector<int> outputs_;  // those of them that a call writes
  bool may_throw_ = false;
  StepContext context_;
  std::unique_ptr<Variant> variant_;
  bool is_dry_ = true;
  bool is_stock_dry_ = true;
};

/// Runs a trace's calls one by one, and returns the storages of its kept buffers.
std::vector<c10::Storage> run_trace(const Trace& trace, const TraceArguments& arguments,
                                    c10::Device device, const Salvage& salvage = {});

/// Whether a capture takes this call. Nothing runs on the GPU.
bool can_capture(const KnownCall& call, c10::Device gpu);

/// The trace's buffers that are external, in order.
std::vector<int> external_buffers(const Trace& trace);

}  // namespace stepgraph
