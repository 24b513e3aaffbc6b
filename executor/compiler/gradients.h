#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/record/recorder.h"
#include "stepgraph/graphs/record/state_keeper.h"

namespace stepgraph {

/// Makes `.grad` start a replay as the caller left it, and end as the eager step leaves it.
///
/// A graph needs fixed addresses and `.grad` has none, so each leaf gets a buffer for its gradient,
/// which all executors share. The exception is the usual one: a gradient that the step clears first
/// and an adopted optimizer consumes needs no buffer, and is a temporary of the plan.
class Gradients {
 public:
  Gradients() = default;
  /// `consumed` are the parameters of the optimizers that the step updates.
  Gradients(const std::vector<StateKeeper::Leaf>& leaves, const std::vector<at::Tensor>& consumed,
            bool keep);

  // Around each run of the step while compiling.
  void begin_run() const;
  void end_recorded_run(const HasSeen& has_seen);
  /// After a run that was not recorded: does to the buffers what the graph does.
  void end_run() const;
  /// After the last recording: lets go of the buffers that the graph does not use.
  void settle();

  std::vector<at::Tensor> leaves() const;
  bool is_buffer(const void* address) const;

  /// Returns whether a buffer has moved, so that the graph has to follow it.
  bool before_replay() const;
  void after_replay() const;

 private:
  struct GradBuffer {
    at::Tensor tensor;
    bool zero = true;   // known to be, at the end of what has been launched
    at::Tensor handle;  // what `.grad` gets
    // The caller has kept such a gradient past its time before, and so gets copies.
    bool hands_out_copies = false;
  };

  enum class End : uint8_t { untouched, cleared, in_place, replaced };

  struct Entry {
    at::Tensor leaf;
    std::shared_ptr<GradBuffer> buffer;  // null for a leaf that had no gradient and gets none
    bool consumed = false;
    bool receives = false;
    bool read = false;
    End end = End::untouched;
  };

  static std::shared_ptr<GradBuffer> buffer_of(const at::Tensor& leaf);
  static void hand_out(const Entry& entry);

  std::vector<Entry> entries_;
  bool keep_ = false;
};

}  // namespace stepgraph
