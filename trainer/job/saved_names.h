// What saving and restoring have to agree on.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "stepgraph/trainer/checkpoint/settings.h"
#include "stepgraph/trainer/job/job.h"

namespace stepgraph::checkpoint {

/// In state.safetensors, what comes before `step` and the moments of each of the optimizer's
/// parameters.
std::vector<std::string> optimizer_prefixes(Job& job, const AdoptedOptimizer& optimizer);
std::string random_state_name(int rank);
inline constexpr std::string_view guard_prefix = "guard.";

std::map<std::string, std::string> settings_of(const Job& job);

}  // namespace stepgraph::checkpoint
