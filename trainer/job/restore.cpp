#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>

#include "stepgraph/executor/optim/adopted.h"
#include "stepgraph/executor/optim/parameter_shard.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/job/checkpoint.h"

namespace stepgraph::checkpoint {
namespace {

constexpr std::string_view weights_alone =
    "Use the optimizer and the frozen layers that it was saved with, or start a new run from its "
    "weights with `weights:`.";

class SavedState {
 public:
  explicit SavedState(const std::filesystem::path& path)
      : path_(path), tensors_(read_by_name(path)) {}

  bool has(const std::string& name) const { return tensors_.contains(name); }

  at::Tensor get(const std::string& name, at::IntArrayRef shape) const {
    if (has(name) && tensors_.at(name).sizes() == shape) return tensors_.at(name);
    throw InputError({path_}, fmt::format("it has no tensor {:?} of shape {}. {}", name,
                                          format_shape(shape), weights_alone));
  }

 private:
  std::string path_;
  TensorsByName tensors_;
};

std::vector<AdoptedOptimizer::Saved> read_optimizer(Job& job, const AdoptedOptimizer& optimizer,
                                                    const SavedState& state, const Found& found) {
  if (found.manifest.optimizer != optimizer.name()) {
    throw InputError({found.folder},
                     fmt::format("its optimizer is {:?}, and the step file's {:?}. {}",
                                 found.manifest.optimizer, optimizer.name(), weights_alone));
  }
  const std::vector<at::Tensor> parameters = optimizer.parameters();
  const std::vector<std::string> prefixes = optimizer_prefixes(job, optimizer);
  std::vector<AdoptedOptimizer::Saved> all(parameters.size());
  for (size_t i = 0; i < all.size(); ++i) {
    all[i].count = state.get(prefixes[i] + "step", {});
    for (const std::string& name : optimizer.moment_names(i)) {
      all[i].moments.push_back(state.get(prefixes[i] + name, whole_sizes(parameters[i])));
    }
  }
  return all;
}

std::vector<std::string> differences(const Job& job, const Manifest& manifest, bool same_device) {
  std::vector<std::string> notes;
  for (const auto& [name, now] : settings_of(job)) {
    const std::string before = manifest.setting(name).value_or(now);
    if (before == now) continue;
    notes.push_back(
        fmt::format("Changed since the checkpoint: {}, from {} to {}.", name, before, now));
  }
  if (!same_device || job.ranks() != manifest.ranks) {
    notes.push_back(
        fmt::format("The checkpoint is from {} rank{} on {}, so random draws will differ.",
                    manifest.ranks, manifest.ranks > 1 ? "s" : "", manifest.device));
  }
  return notes;
}

}  // namespace

Restored restore(Job& job, const Found& found) {
  const c10::DeviceGuard on_device(job.device());
  const auto& [folder, manifest] = found;
  Arranged data = data_to_resume(job.file(), job.shared_dataset(), found);
  if (const auto& shape = data.dataset->layout().inputs[0].shape;
      data.input_order.empty() && shape != job.dataset().layout().inputs[0].shape) {
    throw InputError({folder},
                     fmt::format("its categories and flags make {} inputs, and those of these rows "
                                 "make {}. Resume with the command, or start from `weights:`.",
                                 shape.at(0), job.dataset().layout().inputs[0].shape.at(0)));
  }
  if (const auto classes = job.model().summary().classes) data.dataset->check_labels(*classes);
  const TensorsByName weights = read_weights(folder / weights_name, job.model().summary()).tensors;
  const SavedState state(folder / state_name);
  const auto optimizer =
      job.optimizer() != nullptr ? AdoptedOptimizer::of(*job.optimizer()) : nullptr;
  std::vector<AdoptedOptimizer::Saved> moments;
  if (optimizer) moments = read_optimizer(job, *optimizer, state, found);

  at::Generator generator = at::globalContext().defaultGenerator(job.device());
  const bool same_device = (manifest.device == "cuda") == job.device().is_cuda();
  if (same_device && job.rank() < manifest.ranks) {
    generator.set_state(
        state.get(random_state_name(job.rank()), generator.get_state().sizes()).clone());
  } else {
    generator.set_current_seed(derive_seed(job.file().seed + job.rank(), manifest.step));
  }
  load_weights(job.model(), weights);
  if (optimizer) {
    optimizer->allocate();
    for (size_t i = 0; i < moments.size(); ++i) optimizer->restore(i, moments[i]);
    optimizer->pull();
  }
  if (job.guard() != nullptr) {
    for (const auto& [name, tensor] : job.guard()->state()) {
      const std::string saved = std::string(guard_prefix) + name;
      if (state.has(saved)) tensor.copy_(state.get(saved, {}));
    }
  }
  const std::vector<std::string> said = job.dataset().notes();
  for (std::string& note : data.dataset->notes()) {
    if (std::ranges::count(said, note) == 0) data.notes.push_back(std::move(note));
  }
  job.replace_data(data.dataset, data.input_order);
  job.seek({manifest.step, manifest.rows_drawn, manifest.position});
  std::ranges::move(differences(job, manifest, same_device), std::back_inserter(data.notes));
  return {std::move(data.notes), !data.input_order.empty()};
}

Restored restore(Job& job, const std::filesystem::path& path) {
  const Found found = find(path, refuse_damage);
  const Arranged data = data_to_resume(job.file(), job.shared_dataset(), found);
  const ModelSummary model = check_model(job.file(), data.dataset->layout(), job.ranks());
  read_weights(found.folder / weights_name, model);  // a tensor's name says more
  require_same_layers(found, job.file(), model);
  return restore(job, found);
}

}  // namespace stepgraph::checkpoint
