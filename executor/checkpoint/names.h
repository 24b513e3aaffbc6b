// What saving and restoring have to agree on.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "stepgraph/executor/job/job.h"

namespace stepgraph::checkpoint {

/// In state.safetensors, what comes before `step` and the moments of each of the optimizer's
/// parameters.
std::vector<std::string> optimizer_prefixes(Job& job, const AdoptedOptimizer& optimizer);
/// PyTorch's.
std::string moment_name(size_t moment, size_t moments);
std::string random_state_name(int rank);
inline constexpr std::string_view guard_prefix = "guard.";

std::map<std::string, std::string> settings_of(const Job& job);
inline constexpr const char* scale_setting = "data.scale";
inline constexpr const char* model_setting = "the layers' checksum";
/// Of all in the layers that changes what they compute from given weights.
std::string layers_checksum(const StepFile& file);

inline constexpr const char* held_out_count_setting = "held-out rows";
/// Only in the checkpoints of `train`, which have a best validation loss.
inline constexpr const char* held_out_setting = "the held-out rows' checksum";
/// It reads them all, a few MiB at a time.
std::string held_out_checksum(const Job& job);

}  // namespace stepgraph::checkpoint
