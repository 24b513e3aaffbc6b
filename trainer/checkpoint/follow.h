// What a job takes over from a stored run besides its tensors: the order of the columns, and which
// rows are held out. Also what that run's settings say of the layers and the rows, and how to hold
// a step file against that.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "stepgraph/trainer/checkpoint/weights.h"
#include "stepgraph/trainer/data/sources/arrange.h"

namespace stepgraph::checkpoint {

/// The data as a run that goes on from the checkpoint takes it. Throws InputError.
Arranged data_to_resume(const StepFile& file, std::shared_ptr<Dataset> dataset, const Found& found);

struct Start {
  std::shared_ptr<Dataset> dataset;
  FittedWeights weights;
  std::vector<std::string> notes;  ///< sentences for the user
};

/// Reads what the step file's `weights` names, if anything, and arranges the data for it. Throws
/// InputError.
Start start_of(const StepFile& file, std::shared_ptr<Dataset> dataset, int ranks);

inline constexpr const char* scale_setting = "data.scale";
inline constexpr const char* model_setting = "the layers' checksum";

std::string layers_checksum(const StepFile& file);

/// How the file's layers compute something else from the checkpoint's weights, as part of a
/// sentence. Without an outline in the manifest, any change to the layers' text counts.
std::optional<std::string> layers_difference(const Manifest& manifest, const StepFile& file,
                                             const ModelSummary& model);
/// Throws InputError with that.
void require_same_layers(const Found& found, const StepFile& file, const ModelSummary& model);

inline constexpr const char* training_count_setting = "training rows";
inline constexpr const char* held_out_count_setting = "held-out rows";
/// Only in the checkpoints of `train`, which have a best validation loss.
inline constexpr const char* held_out_setting = "the held-out rows' checksum";
/// It reads them all, a few MiB at a time.
std::string held_out_checksum(const Dataset& dataset, double scale);

}  // namespace stepgraph::checkpoint
