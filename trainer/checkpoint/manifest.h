// checkpoint.json, which docs/checkpoints.md describes.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "stepgraph/support/checksum.h"
#include "stepgraph/support/error.h"
#include "stepgraph/trainer/data/field.h"
#include "stepgraph/trainer/data/row_order.h"
#include "stepgraph/trainer/layers/outline.h"

namespace stepgraph::checkpoint {

/// Version 2 has a table's encoding or its classes by name. Without those, 1 is written.
inline constexpr int format_version = 2;
inline constexpr const char* manifest_name = "checkpoint.json";
inline constexpr const char* weights_name = "model.safetensors";
inline constexpr const char* state_name = "state.safetensors";

/// A checkpoint is not as it was written.
class DamageError : public InputError {
 public:
  using InputError::InputError;
};

/// How well a run has done so far.
struct Scores {
  std::optional<double> loss;
  std::optional<double> best_validation_loss;
  std::optional<int64_t> best_validation_step;

  bool operator==(const Scores&) const = default;
};

struct Manifest {
  int64_t step = 0;
  int64_t rows_drawn = 0;
  DataPosition position;
  int64_t ranks = 1;
  std::string device;     ///< `cpu` or `cuda`
  std::string optimizer;  ///< its kind, or empty
  /// The schedule and all else that a resumed run takes from its step file, to tell what changed.
  std::map<std::string, std::string> settings;
  BatchLayout layout;
  std::optional<uint64_t> split_seed;  ///< as Dataset has it
  Outline layers;                      ///< may be empty
  Scores scores;
  std::map<std::string, FileSummary> files;

  std::optional<std::string> setting(const std::string& name) const {
    return settings.contains(name) ? std::optional(settings.at(name)) : std::nullopt;
  }
};

/// What the weights' file says of itself, so that it can be used without its folder: all of the
/// manifest that tells how they were trained, and nothing of the run's progress.
Manifest about_weights(const Manifest& manifest);

std::string to_text(const Manifest& manifest);

/// Throws DamageError, or InputError for a version that is too new.
Manifest parse_manifest(std::string_view text, const std::string& path);

}  // namespace stepgraph::checkpoint
