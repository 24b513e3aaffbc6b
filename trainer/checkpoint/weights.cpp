#include "stepgraph/trainer/checkpoint/weights.h"

#include <algorithm>

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "stepgraph/executor/optim/parameter_shard.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/formats/tensor_file.h"

namespace stepgraph::checkpoint {
namespace {

// DistributedDataParallel and torch.compile put these before every name.
void drop_wrappers(TensorsByName& tensors, const ModelSummary& model) {
  for (const std::string_view prefix : {"_orig_mod.", "module.", "_orig_mod."}) {
    const auto wrapped = [&](const auto& entry) { return entry.first.starts_with(prefix); };
    const auto ours = [&](const WeightShape& weight) { return weight.name.starts_with(prefix); };
    if (!std::ranges::all_of(tensors, wrapped) || std::ranges::any_of(model.weights, ours))
      continue;
    for (auto& [name, tensor] : std::exchange(tensors, {}))
      tensors[name.substr(prefix.size())] = tensor;
  }
}

}  // namespace

TensorsByName read_by_name(const std::filesystem::path& file, const Location& named_at) {
  TensorsByName tensors;
  for (auto& [name, tensor] : formats::read_tensors(file, named_at)) tensors[name] = tensor;
  return tensors;
}

FoundWeights find_weights(const std::filesystem::path& path, const OnDamage& on_damage) {
  if (std::filesystem::is_directory(path)) {
    Found found = find(path, on_damage);
    return {found.folder / weights_name, std::move(found)};
  }
  const std::filesystem::path folder = path.parent_path();
  if (path.filename() == weights_name && std::filesystem::exists(folder / manifest_name))
    return {path, Found{folder, check(folder, /*weights_alone=*/true)}};
  const auto description = formats::safetensors_description(MappedFile(path, {}).bytes());
  if (!description) return {path};
  return {path, Found{path, parse_manifest(*description, path)}};
}

FittedWeights read_weights(const std::filesystem::path& file, const ModelSummary& model,
                           bool strict, const Location& named_at) {
  TensorsByName unused = read_by_name(file, named_at);
  drop_wrappers(unused, model);
  const auto refuse = [&](const std::string& name, const std::string& why) {
    return InputError({file, 0, fmt::format("tensor {:?}", name)}, why);
  };
  FittedWeights fitted;
  std::map<std::string, std::string> misfits;
  for (const auto& [name, shape, owner] : model.weights) {
    const auto entry = unused.extract(name);
    if (!entry) continue;
    const at::Tensor& tensor = entry.mapped();
    if (tensor.sizes() != shape) {
      misfits[name] = fmt::format("its shape is {} in the file, and {} in the model",
                                  format_shape(tensor.sizes()), format_shape(shape));
      if (!strict) continue;
      throw refuse(name, misfits[name] +
                             ". Use the model that it was saved from, or start from the weights "
                             "that fit, with `weights: {file: ..., strict: false}`.");
    }
    const auto [twin, is_new] = fitted.tensors.emplace(owner, tensor);
    if (!is_new && !twin->second.to(tensor.dtype()).equal(tensor)) {
      throw refuse(name,
                   fmt::format("the model ties it to {:?}, but they differ. Remove `tie`.", owner));
    }
  }
  fitted.unused = mapped(unused, &TensorsByName::value_type::first);
  // Batch norm's count of batches fits any model, and is nothing to start from.
  const bool needs_all = strict || std::ranges::all_of(fitted.tensors, [](const auto& entry) {
                           return entry.second.dim() == 0;
                         });
  // safetensors' own save_model keeps a tied weight under just one of its names.
  for (const auto& [name, shape, owner] : model.weights) {
    const auto misfit = misfits.find(name);
    if (fitted.tensors.contains(owner)) {
      fitted.loaded.push_back(name);
    } else if (!needs_all) {
      fitted.not_loaded.push_back(
          misfit == misfits.end() ? name : fmt::format("{} ({})", name, misfit->second));
    } else {
      const std::string why = misfit != misfits.end()
                                  ? misfit->second + "."
                                  : "the model has it, and the file does not. " +
                                        (unused.empty() ? "Use the model that was saved."
                                                        : suggest(name, fitted.unused));
      throw refuse(
          name, strict ? why : why + " No other weight fits either, so nothing would be loaded.");
    }
  }
  if (needs_all && !unused.empty()) {
    throw refuse(unused.begin()->first,
                 "the file has it, and the model does not. Use the model that was saved.");
  }
  return fitted;
}

void load_weights(const Model& model, const TensorsByName& weights) {
  const c10::NoGradGuard no_grad;
  for (const auto& [name, tensor] : model.state_dict()) {
    if (const auto found = weights.find(name); found != weights.end())
      tensor.copy_(shard_of(found->second, tensor));
  }
}

}  // namespace stepgraph::checkpoint
