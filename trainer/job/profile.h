// Times a step file's step: call by call, or as a whole.
#pragma once

#include <filesystem>
#include <optional>

#include "stepgraph/executor/profile.h"
#include "stepgraph/trainer/job/job.h"

namespace stepgraph {

/// Times each call of a step file's step, on one stream, between two readings of the device's
/// clock. All ranks call it together.
Profile profile(const std::filesystem::path& file, const JobOptions& options = {});

/// The replay of median length among 9, of a job that is loaded for the purpose.
Timeline measure_timeline(const std::filesystem::path& file, const JobOptions& options = {});

struct BenchResult {
  double us = 0;       ///< a step on the wall clock: the median of several runs
  double spread = 0;   ///< the slowest run over the fastest
  double host_us = 0;  ///< the median time that the host needs to issue one step
  /// What torch's allocator cannot give back while the step lives. Nothing on the CPU.
  std::optional<double> held_mib;
  double startup_s = 0;  ///< loading, compiling and the first steps
};

/// Times a step file's step, from freshly drawn weights. All ranks call these together.
BenchResult bench_replay(const std::filesystem::path& file, const JobOptions& options = {});
BenchResult bench_eager(const std::filesystem::path& file, const JobOptions& options = {});

}  // namespace stepgraph
