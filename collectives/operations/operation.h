#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

#include "stepgraph/collectives/common/reduction.h"
#include "stepgraph/collectives/operations/kind.h"

namespace stepgraph {

/// One tensor's part in a collective. One in place has no input, a send has no output, and a
/// barrier has neither.
struct Transfer {
  OperationKind kind = OperationKind::all_reduce;
  at::Tensor output;
  at::Tensor input;
  Reduction reduction = Reduction::sum;
  int peer = 0;  ///< the root, or the other end of a send or a receive

  const at::Tensor& source() const { return input.defined() ? input : output; }
  /// The elements of the larger tensor.
  int64_t elements() const;
  int64_t bytes() const;
  /// `all_reduce (sum) of 640 Float`. The ranks agree if theirs are equal, and a send reads as its
  /// receive does.
  std::string str(int rank) const;
};

struct StockCollective;

/// One launch, whichever back end runs it.
struct Operation {
  std::vector<Transfer> transfers;
  std::optional<std::chrono::milliseconds> timeout;

  // Only for all-reduces with one reduction.
  /// The tensors lie in ascending order in one allocation, and the gaps may be overwritten.
  bool joined = false;
  /// A rank needs the result only in its Shard of each tensor.
  bool sharded = false;
  bool bf16 = false;  ///< float32 and float64 values travel as bfloat16
  /// One number that multiplies this rank's values first; 0 clears even NaN. An average then
  /// divides by the sum of the weights.
  at::Tensor weight;

  /// In place of transfers. It outlives this.
  const StockCollective* stock = nullptr;

  /// Of its transfers' kind, or `coalesced` if they differ.
  std::string_view name() const;
  int64_t bytes() const;
  /// For people.
  std::string str(int rank) const;
  /// All that the ranks must agree on, without the sends and receives. Empty if there is no more.
  std::string signature() const;
  std::vector<at::Tensor> tensors() const;
  /// Of the tensors that it writes, so that autograd and kept 16-bit weights know of the change.
  void bump_versions() const;

  /// Throws InputError unless this rank of a group on `device` can run it.
  void validate(c10::Device device, int rank, int ranks) const;
};

/// A dense tensor's elements as a vector, in the order of its memory.
at::Tensor flat_view(const at::Tensor& dense);

}  // namespace stepgraph
