// Runs a program with no plan: call by call, on the current stream, with torch's own allocator. It
// launches the kernels that eager would have, and frees each temporary after its last use.
#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Generator.h>
#include <c10/core/Storage.h>

#include "stepgraph/graphs/program/program.h"

namespace stepgraph {

/// Gets the results that were there when a call threw. The others are null.
using Salvage = std::function<void(std::vector<c10::Storage>)>;

/// `storages` go by buffer, and are empty for temporaries. Returns those of the outputs. The
/// generators move on as in a replay.
std::vector<c10::Storage> run_stepwise(const Program& program, std::vector<c10::Storage> storages,
                                       c10::Device device,
                                       const std::vector<at::Generator>& generators,
                                       const Salvage& salvage = {});

/// A `Target::Evaluator`.
std::vector<float> evaluate(const Program& program, c10::Device device);

}  // namespace stepgraph
