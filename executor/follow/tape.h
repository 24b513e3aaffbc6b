// The calls that have been answered and have not run yet. Their results are real tensors on
// storages with no memory, which get it when the tape is run. Every storage on the tape is watched,
// so that code which asks for a pointer finds the tape run first.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "stepgraph/executor/follow/trace.h"
#include "stepgraph/torch_compat/pointer_watch.h"

namespace stepgraph {

class Tape {
 public:
  /// A place on it.
  struct Mark {
    size_t entries = 0;
    size_t operands = 0;
    size_t numbers = 0;
    size_t values = 0;
  };

  /// What lies after a Mark.
  struct Stretch {
    Trace trace;
    TraceArguments arguments;
    std::vector<c10::Storage> held;  ///< those of the externals
    std::vector<c10::Storage> kept;  ///< in the order of their buffers
  };

  /// The calls that one value depends on. That value is its one kept buffer.
  struct Slice {
    Stretch stretch;
    size_t first = 0;  ///< of those entries
  };

  /// Identifies a value that depends on no input and no state.
  struct Constant {
    uint64_t hash = 0;
    size_t since = 0;  ///< the first entry that it depends on
  };

  Tape() = default;
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  bool empty() const { return entries_.empty(); }
  Mark mark() const { return {entries_.size(), operands_.size(), numbers_.size(), values_.size()}; }
  bool has(const c10::StorageImpl* storage) const { return value_of_.count(storage) > 0; }
  bool writes(const c10::StorageImpl* storage) const;
  bool makes(const c10::StorageImpl* storage) const;
  /// False for nearly every storage that no tape has. It is safe from any thread, with no lock.
  static bool may_have(const c10::StorageImpl& storage);
  static bool has_no_memory(const c10::StorageImpl& storage);
  std::optional<Constant> constant_of(const at::Tensor& tensor) const;

  /// Whether a call under these settings may follow those that it has.
  bool admits(const KernelSettings& settings) const { return empty() || settings == settings_; }
  /// Likewise for an element-wise one, which depends on no other setting.
  bool admits_default_type() const;
  /// Likewise for one that draws: the generator must not have got another seed.
  bool admits(const at::Generator& generator) const;

  /// Adds the call, moves a GPU's generator past its draws, and returns its fresh storages.
  c10::SmallVector<c10::Storage, 4> add(const KnownCall& call,
                                        c10::ArrayRef<const at::Tensor*> tensors,
                                        const std::vector<int64_t>& numbers, c10::Device device);
  /// Adds all of a trace's calls, and returns the storages of its kept buffers.
  std::vector<c10::Storage> add(const Trace& trace, const std::vector<Window>& externals,
                                const std::vector<int64_t>& numbers, c10::Device device);

  /// What it makes in `from` is in `to` from now on, which was empty. `from` is left empty.
  void move(c10::StorageImpl& from, const c10::Storage& to);

  Stretch since(const Mark& mark) const;
  /// For a storage that it makes. Nothing if the calls are many or large, draw, have an effect or
  /// write older memory.
  std::optional<Slice> slice_for(const c10::StorageImpl* storage, size_t most_calls) const;
  /// Stops watching, and returns all of it. The caller gives the kept storages their memory.
  Stretch take();

 private:
  friend class IndexCheck;

  struct Value {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage{c10::intrusive_ptr<c10::StorageImpl>()};
    c10::Storage
        held;  // for one from before the tape. Autograd counts the references to the others.
    int64_t bytes = 0;
    bool on_host = false;
    bool written = false;
    PointerWatch* watch = nullptr;
    std::optional<Constant> constant;
  };
  class Closer;

  std::span<const Trace::Operand> operands_at(const Mark& at) const;
  std::optional<std::vector<Mark>> calls_behind(int64_t wanted, Mark at, size_t most_calls) const;
  std::optional<Slice> slice_for(int64_t value, const Mark& end, size_t most_calls) const;
  void start();
  int value_of(c10::StorageImpl& storage);
  c10::Storage add_fresh(int64_t bytes, c10::Device device);
  void watch(Value& value, c10::StorageImpl& storage);
  int64_t draw(const at::Generator& generator, int64_t count);
  void track_constants(const KnownCall& call, const std::vector<int64_t>& numbers);

  std::vector<Trace::Entry> entries_;     // a draw is the generator's own offset
  std::vector<Trace::Operand> operands_;  // a buffer is a value, or -1 if it has no elements
  std::vector<int64_t> numbers_;
  std::vector<Value> values_;
  ska::flat_hash_map<const c10::StorageImpl*, int> value_of_;
  std::vector<RandomStart> seeds_;
  KernelSettings settings_;
  at::ScalarType default_type_ = at::kFloat;
  std::deque<PointerWatch> watches_;
  size_t watches_in_use_ = 0;
};

}  // namespace stepgraph
