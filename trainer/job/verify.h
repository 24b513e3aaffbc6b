#pragma once

#include <cstdint>
#include <filesystem>

#include "stepgraph/executor/common/comparison.h"
#include "stepgraph/trainer/job/job.h"

namespace stepgraph {

/// Runs a step file's replay beside eager libtorch, each step from eager's state: `steps` batches,
/// and then one of each other size. docs/command-line.md gives the bounds. All ranks call it
/// together, and get the same report.
VerifyReport verify(const std::filesystem::path& file, const JobOptions& options = {},
                    int64_t steps = default_verify_steps);

}  // namespace stepgraph
