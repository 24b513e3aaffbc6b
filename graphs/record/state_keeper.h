#pragma once

#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/record/call.h"
#include "stepgraph/graphs/record/stand_ins.h"
#include "stepgraph/graphs/record/storage_map.h"
#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph {

/// Lets a step run for real and leave no trace. After each run it puts back every tensor on the
/// step's device that was written, and every `.grad`. When it ends it puts back the generators.
class StateKeeper {
 public:
  /// A tensor that autograd gives a `.grad`.
  struct Leaf {
    at::Tensor tensor;
    at::Tensor gradient;    ///< as the caller left it
    at::Tensor data;        ///< its first storage, which a step could swap for another
    bool receives = false;  ///< backward reached it
  };

  /// `parameters` are the leaves that are known before the step first touches them.
  StateKeeper(c10::Device device, const std::vector<at::Tensor>& parameters, Constants& constants);
  ~StateKeeper();
  StateKeeper(const StateKeeper&) = delete;
  StateKeeper& operator=(const StateKeeper&) = delete;

  /// For a step whose kernels may write what no call shows: these are put back, and with
  /// `all_that_calls_take` so is whatever a call only reads.
  void protect(std::vector<at::Tensor> tensors, bool all_that_calls_take);

  /// Runs `step` with `observe` on its calls. That passes each call to `run_call`, unless it knows
  /// that nothing will execute.
  void run(const std::function<void()>& step, const Interception::Observer& observe);
  c10::ArrayRef<c10::IValue> run_call(Call& call, const std::string& label);

  /// Runs `step` only so that libraries initialise. Throws CompileError for state that the step
  /// makes, rebinds or sets up on its first run, which a graph could not follow.
  void warm_up(const std::function<void()>& step);

  c10::Device device() const { return device_; }
  const std::vector<Leaf>& leaves() const { return leaves_; }
  /// The device's default generator, then the others on it that the step has used.
  const std::vector<at::Generator>& generators() const { return generators_; }

 private:
  struct Carried {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::string reader;
  };

  using Writes = std::map<std::pair<const c10::StorageImpl*, std::string>, std::string>;

  Leaf& leaf(const at::Tensor& tensor);
  void keep_generator(const at::Generator& generator);
  void check_device(const at::Tensor& tensor, const std::string& label) const;
  void note_argument(const at::Tensor& tensor, bool written, const std::string& label);
  void check_carried() const;
  void check_first_writes();
  void back_up(const c10::Storage& storage);
  bool restore();

  c10::Device device_;
  Constants& constants_;
  std::vector<at::Tensor> protected_;
  bool protects_all_ = false;
  bool warming_ = false;
  int run_ = 0;
  StorageMap<int> made_in_run_;
  std::vector<Carried> carried_;  // read in this run, and made in an earlier one
  std::unordered_map<const c10::StorageImpl*, std::pair<at::Tensor, at::Tensor>> backups_;
  Writes writes_;  // to outside tensors in this run: the label, by storage and operator
  Writes first_writes_;
  std::vector<Leaf> leaves_;
  std::unordered_map<const c10::TensorImpl*, size_t> leaf_index_;
  std::vector<std::function<void()>> accumulators_;  // each puts a leaf's own back
  std::vector<at::Generator> generators_;
  std::vector<GeneratorState> generator_states_;
};

}  // namespace stepgraph
