// Makes a Program of one run of a step. It sees each call below autograd and autocast, and knows
// values by their storage. What a graph could not repeat is refused here, with the line that it
// came from.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/program/program.h"
#include "stepgraph/graphs/record/state_keeper.h"

namespace stepgraph {

struct Recording {
  Program program;
  /// By buffer: set for the inputs, which come first, and for the outside buffers.
  std::vector<c10::Storage> storages;
  /// The tensors through which the step reached the outside buffers.
  std::unordered_map<const c10::TensorImpl*, at::Tensor> outside_tensors;
  /// The tensors on the host that calls took by value, with the first such call.
  std::unordered_map<const c10::StorageImpl*, std::pair<at::Tensor, std::string>> host_scalars;
};

/// Whether a call so far has had this tensor's storage.
using HasSeen = std::function<bool(const at::Tensor&)>;
using RecordedStep = std::function<std::vector<at::Tensor>(const HasSeen&)>;

/// Turns one run of a step into a Program. On the CPU the step runs for real. On a GPU it runs
/// inside a capture that is thrown away, so nothing executes and libraries take the path that they
/// take under capture.
///
/// `step` reads `inputs`, and returns its outputs. Throws CompileError for a call that a graph
/// cannot repeat, and unless the step is to be captured `as_is`, for work that no call shows.
Recording record_step(StateKeeper& keeper, const std::vector<at::Tensor>& inputs,
                      const RecordedStep& step, bool as_is);

/// Throws CompileError unless two recordings of one step are the same. What differs is something
/// that the host decides, and that a graph would freeze.
void check_repeats(const Recording& first, const Recording& second);

}  // namespace stepgraph
