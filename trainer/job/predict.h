#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "stepgraph/trainer/checkpoint/manager.h"
#include "stepgraph/trainer/job/job.h"

namespace stepgraph {

/// A step file's model with trained weights, in evaluation mode.
class Predictor {
 public:
  /// `weights` is a run's folder, a checkpoint, or a safetensors file. Only the last needs the data
  /// that the step file names, to tell the shapes of the inputs. Throws InputError if the file's
  /// layers compute something else than the checkpoint's.
  Predictor(const std::filesystem::path& file, const std::filesystem::path& weights,
            const JobOptions& options = {},
            const checkpoint::OnDamage& on_damage = checkpoint::refuse_damage);

  const StepFile& file() const { return file_; }

  /// That of the training data, whose target gives the order of the outputs.
  const BatchLayout& layout() const { return layout_; }

  /// Checks all rows of these files, and then hands `take` the model's output for one batch after
  /// another, as float32 on the host. Returns how many tokens or bytes at the end fill no row.
  /// `notes` gets the data's.
  int64_t run(const std::vector<std::filesystem::path>& data,
              const std::function<void(const at::Tensor&)>& take,
              std::vector<std::string>* notes = nullptr) const;

 private:
  void follow(const checkpoint::Manifest& manifest, const JobOptions& options);
  bool has_room_for(size_t input, int64_t classes) const;
  void check_fit(const BatchLayout& given, const Location& where) const;

  StepFile file_;
  c10::Device device_;
  CompileOptions compiling_;
  BatchLayout layout_;
  std::optional<Model> model_;
};

}  // namespace stepgraph
