// Tensors that a step makes from the host's values alone, and its work on the host beside a GPU.
// Neither stops host code from being skipped.
//
// A literal, such as `torch.tensor(0.5)` or `torch.arange(8).cuda()`, is the same whenever that
// code finds the same state. A draw on the host is not. It may only steer the code, as in `if
// torch.rand([]) < chance`, and is made again before each skip.
#pragma once

#include <span>
#include <vector>

#include <ATen/core/dispatch/Dispatcher.h>

#include "stepgraph/executor/follow/known_calls.h"
#include "stepgraph/graphs/record/storage_map.h"

namespace stepgraph {

/// Calls that draw on the host, or depend on a draw. Only they hold their tensors.
class HostDraws {
 public:
  struct Call {
    c10::OperatorHandle op;
    std::vector<c10::IValue> arguments;
    c10::IValue result;  ///< a tensor or a truth value
  };

  explicit HostDraws(std::span<const Call> calls = {}) : calls_(calls.begin(), calls.end()) {}

  bool empty() const { return calls_.empty(); }
  /// Makes the calls again, and then calls `go_on` if each truth value comes out as before. Unless
  /// that returns true, the generator goes back.
  bool repeat(c10::function_ref<bool()> go_on) const;

 private:
  std::vector<Call> calls_;
};

/// Of one call of the step.
class HostWork {
 public:
  /// What was made before this does not count as the next part's own.
  void begin_part() { ++part_; }

  void add_literal(const at::Tensor& tensor) { origins_.set(tensor.storage(), {part_, false}); }
  bool is_literal(const c10::Storage& storage) const {
    return source_of(storage) == Source::literals;
  }
  /// Whether each tensor on the host among them is a plain number or a literal.
  bool has_only_literals(std::span<const c10::IValue> arguments) const {
    return source_of(arguments) == Source::literals;
  }

  /// Takes in a call on the host that has run. Returns whether a part can stand for it.
  bool note(const OperatorFacts& facts, HostDraws::Call call);
  const std::vector<HostDraws::Call>& draws() const { return draws_; }

 private:
  /// Each is less known than the one before.
  enum class Source : uint8_t { literals, draws, other };
  struct Origin {
    int64_t part = 0;
    bool is_drawn = false;
  };

  Source source_of(const c10::Storage& storage) const;
  Source source_of(std::span<const c10::IValue> arguments) const;

  StorageMap<Origin> origins_;
  std::vector<HostDraws::Call> draws_;
  int64_t part_ = 0;
};

}  // namespace stepgraph
