#include "stepgraph/executor/checkpoint/weights.h"

#include <algorithm>

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "stepgraph/executor/checkpoint/shelf.h"
#include "stepgraph/executor/formats/tensor_file.h"
#include "stepgraph/support/text.h"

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

std::vector<std::string> names_of(const TensorsByName& tensors) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return names;
}

}  // namespace

TensorsByName read_by_name(const std::filesystem::path& file, const Location& named_at) {
  TensorsByName tensors;
  for (auto& [name, tensor] : formats::read_tensors(file, named_at)) tensors[name] = tensor;
  return tensors;
}

TensorsByName read_weights(const std::filesystem::path& file, const ModelSummary& model,
                           bool strict, const Location& named_at) {
  TensorsByName unused = read_by_name(file, named_at);
  drop_wrappers(unused, model);
  const auto refuse = [&](const std::string& name, const std::string& why) {
    return InputError({file, 0, fmt::format("tensor {:?}", name)}, why);
  };
  TensorsByName found;
  for (const auto& [name, shape, owner] : model.weights) {
    const auto entry = unused.extract(name);
    if (!entry) continue;
    const at::Tensor& tensor = entry.mapped();
    if (tensor.sizes() != shape) {
      throw refuse(name,
                   fmt::format("its shape is {}, and the model's is {}. Use the model that it "
                               "was saved from.",
                               format_shape(tensor.sizes()), format_shape(shape)));
    }
    const auto [twin, is_new] = found.emplace(owner, tensor);
    if (!is_new && !twin->second.to(tensor.dtype()).equal(tensor)) {
      throw refuse(name,
                   fmt::format("the model ties it to {:?}, but they differ. Remove `tie`.", owner));
    }
  }
  // safetensors' own save_model keeps a tied weight under just one of its names.
  for (const auto& [name, shape, owner] : model.weights) {
    if (found.contains(owner) || (!strict && !found.empty())) continue;
    throw refuse(name, "the model has it, and the file does not. " +
                           (unused.empty() ? "Use the model that was saved."
                                           : suggest(name, names_of(unused))));
  }
  if (strict && !unused.empty()) {
    throw refuse(unused.begin()->first,
                 "the file has it, and the model does not. Use the model that was saved.");
  }
  return found;
}

TensorsByName starting_weights(const StepFile& file, const ModelSummary& model) {
  std::filesystem::path path = file.weights->file;
  if (std::filesystem::is_directory(path)) path = find(path, refuse_damage).folder / weights_name;
  return read_weights(path, model, file.weights->strict, file.weights->where);
}

void load_weights(const Model& model, const TensorsByName& weights) {
  const c10::NoGradGuard no_grad;
  for (const auto& [name, tensor] : model.state_dict()) {
    if (const auto found = weights.find(name); found != weights.end()) tensor.copy_(found->second);
  }
}

}  // namespace stepgraph::checkpoint
