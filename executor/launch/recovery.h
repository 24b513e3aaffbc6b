#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "stepgraph/executor/compiler/variant.h"
#include "stepgraph/executor/launch/launch_queue.h"

namespace stepgraph {

/// What a failed collective has left of an executor's state.
struct Damage {
  int64_t whole_steps = 0;  ///< the steps whose updates have been made
  std::string torn;         ///< why the state is not that of a whole step, if it is not

  /// For the end of the error.
  std::string str() const;
};

bool has_any_communicator_failed();

// Each finds out how far the updates came, and sets the optimizers' step counts back to there.

/// After whole `steps` have been launched, and then the micro-batch `begun`, unless that is null.
/// It waits for the abort to empty the queue.
Damage assess_queue(const StepContext& context, const LaunchQueue& queue, int64_t steps,
                    const Variant* begun);
/// After the CPU has stopped inside the step with this number. `gates` had been passed before it.
Damage assess_stopped_run(const StepContext& context, const Variant& variant, int64_t step,
                          int64_t gates);

/// The same for a followed step. Its host code has run ahead of its tensor work, so it notes which
/// step counts each gate stands before.
class CallHistory {
 public:
  using Counts = std::shared_ptr<const std::vector<at::Tensor>>;

  /// The number of the latest call, among those that the weights have had.
  int64_t step() const { return step_; }
  void begin_call();
  /// Unless it has thrown.
  void end_call();
  bool is_open() const { return is_open_; }
  /// For one that has done nothing.
  void take_back_call();

  /// The update behind it has added 1 to each of these, which are on the host.
  void note_gate(Counts counts);
  /// This operator writes state whatever the gates say. Its name has to outlive this.
  void note_write(std::string_view op);

  /// `gates` may be undefined. Afterwards they and the queue are as new.
  Damage assess(LaunchQueue& queue, const at::Tensor& gates);
  /// What the last of those found, until another call has ended.
  Damage damage() const { return {step_, torn_}; }

 private:
  struct Gate {
    int64_t step = 0;
    Counts counts;
  };

  int64_t step_ = 0;
  bool is_open_ = false;
  std::deque<Gate> gates_;  // the latest
  int64_t issued_ = 0;
  std::string_view last_write_;
  int64_t last_write_in_ = 0;
  std::string torn_;
};

}  // namespace stepgraph
