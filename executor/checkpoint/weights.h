// Weights under PyTorch's names.
#pragma once

#include <filesystem>
#include <map>

#include "stepgraph/executor/layers/model.h"

namespace stepgraph::checkpoint {

using TensorsByName = std::map<std::string, at::Tensor>;

TensorsByName read_by_name(const std::filesystem::path& file, const Location& named_at = {});

/// The tensors of a safetensors file, by the weight that each is for. Throws InputError, with the
/// tensor's name, where they do not fit the model. Unless `strict`, either may have more.
TensorsByName read_weights(const std::filesystem::path& file, const ModelSummary& model,
                           bool strict = true, const Location& named_at = {});

/// Those that a step file's `weights` names.
TensorsByName starting_weights(const StepFile& file, const ModelSummary& model);

void load_weights(const Model& model, const TensorsByName& weights);

}  // namespace stepgraph::checkpoint
