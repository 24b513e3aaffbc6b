// All that a job needs to go on where it stopped.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "stepgraph/executor/common/named_tensor.h"
#include "stepgraph/trainer/checkpoint/follow.h"
#include "stepgraph/trainer/job/job.h"

namespace stepgraph::checkpoint {

/// Copies that training no longer changes. They stay on the GPU while it has room.
struct Snapshot {
  Manifest manifest;
  std::vector<NamedTensor> weights;
  std::vector<NamedTensor> state;
  c10::Device device = c10::kCPU;
};

/// All ranks call it together, once their replays have ended. Only the first gets one.
std::optional<Snapshot> take_snapshot(Job& job);

/// Makes `folder`, whole or not at all, from any thread. Throws Error if it exists, or if a weight
/// is not finite.
void write(Snapshot snapshot, const std::filesystem::path& folder);

/// Both of those. All ranks return, or throw, once the first has written.
void save(Job& job, const std::filesystem::path& folder);

struct Restored {
  /// A sentence for each way in which the run will differ from an unbroken one.
  std::vector<std::string> notes;
  /// The job's batches now list their arrays in another order, so its step has to be compiled anew.
  bool inputs_moved = false;
};

/// Each rank calls it with the same checkpoint. Throws InputError, with nothing changed, if that
/// does not fit the job.
Restored restore(Job& job, const Found& found);

/// The same for a path as `find` takes it. Any damage is an error, and so are layers that compute
/// something else.
Restored restore(Job& job, const std::filesystem::path& path);

// What saving and restoring have to agree on.

/// In state.safetensors, what comes before `step` and the moments of each of the optimizer's
/// parameters.
std::vector<std::string> optimizer_prefixes(Job& job, const AdoptedOptimizer& optimizer);
std::string random_state_name(int rank);
inline constexpr std::string_view guard_prefix = "guard.";

std::map<std::string, std::string> settings_of(const Job& job);

}  // namespace stepgraph::checkpoint
