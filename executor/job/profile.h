#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "stepgraph/executor/options.h"
#include "stepgraph/graphs/plan/timeline.h"

namespace stepgraph {

/// The calls of a step that are alike: the same operators on as many bytes.
struct ProfileRow {
  std::string call;
  std::string scope;  ///< of the first
  int64_t count = 0;
  double us = 0;  ///< this and the rest are for one call
  double bytes = 0;
  double operations = 0;
  double limit_us = 0;  ///< what those bytes or operations take at the device's best rate

  /// What all of these calls take beyond the limit.
  double gap_us() const { return static_cast<double>(count) * (us - limit_us); }
};

struct Profile {
  double bytes_per_us = 0;       ///< of a large copy
  std::vector<ProfileRow> rows;  ///< the largest gap first
};

/// Times each call of a step file's step, on one stream, between two readings of the device's
/// clock. All ranks call it together.
Profile profile(const std::filesystem::path& file, const JobOptions& options = {});

/// The replay of median length among 9, of a job that is loaded for the purpose.
Timeline measure_timeline(const std::filesystem::path& file, const JobOptions& options = {});

}  // namespace stepgraph
