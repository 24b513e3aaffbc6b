#include "stepgraph/trainer/layers/sequence.h"

#include <utility>

#include <ATen/autocast_mode.h>

#include "stepgraph/executor/optim/sharded_parameters.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/scope.h"

namespace stepgraph::layers {
namespace {

// Layers whose weights are gathered as one.
struct Block {
  std::vector<const Site*> sites;
  const std::deque<Weight>* weights = nullptr;  // the model's, or null to leave them to inner lists
  int64_t room = 0;                             // in bytes
};

Tensors run(const Site& site, Tensors values, Pass& pass) {
  const Scope scope(site.name);
  if (!site.sources.empty()) values.clear();
  for (const int source : site.sources) {
    values.insert(values.end(), pass.kept[source].begin(), pass.kept[source].end());
  }
  values = site.forward(std::move(values), pass);
  if (site.kept_at >= 0) pass.kept[site.kept_at] = values;
  return values;
}

Tensors run(const Block& block, Tensors values, Pass& pass) {
  for (const Site* site : block.sites) values = run(*site, std::move(values), pass);
  return values;
}

std::vector<ShardedParameters::Use> uses_of(const Block& block, at::DeviceType device) {
  std::optional<at::ScalarType> narrow;
  if (at::autocast::is_autocast_enabled(device)) narrow = at::autocast::get_autocast_dtype(device);
  std::vector<ShardedParameters::Use> uses;
  for (size_t i = block.sites.front()->first_weight; i < block.sites.back()->end_of_weights; ++i) {
    const Weight& weight = (*block.weights)[i];
    uses.push_back({weight.tensor, weight.autocast ? narrow : std::nullopt});
  }
  return uses;
}

// What the block keeps for a later `from:` is among its outputs.
Tensors run_gathered(const Block& block, Tensors values, Pass& pass) {
  const auto uses = uses_of(block, pass.options.device.type());
  const std::vector<size_t> counts = mapped(pass.kept, &Tensors::size);
  const auto for_each_new = [&](const auto& visit) {
    for (size_t i = 0; i < counts.size(); ++i) {
      if (counts[i] == 0) std::ranges::for_each(pass.kept[i], visit);
    }
  };
  size_t kept = 0;
  Tensors outputs = pass.options.shards->gathered(uses, [&] {
    Tensors all;
    const Tensors last = run(block, std::move(values), pass);
    for_each_new([&](const at::Tensor& tensor) { all.push_back(tensor); });
    all.insert(all.end(), last.begin(), last.end());
    return all;
  });
  for_each_new([&](at::Tensor& tensor) { tensor = outputs[kept++]; });
  outputs.erase(outputs.begin(), outputs.begin() + static_cast<ptrdiff_t>(kept));
  return outputs;
}

int64_t bytes_of(const Site& site, const Weights& weights) {
  int64_t elements = 0;
  for (size_t i = site.first_weight; i < site.end_of_weights; ++i)
    elements += c10::multiply_integers(weights.all()[i].shape);
  return elements * int64_t{sizeof(float)};
}

}  // namespace

Layer in_sequence(const std::vector<const Site*>& sites, const Weights& weights,
                  int64_t bucket_bytes) {
  std::vector<Block> blocks;
  for (const Site* site : sites) {
    const int64_t bytes = bytes_of(*site, weights);
    if (blocks.empty() || (bytes > 0 && bytes > blocks.back().room)) {
      const bool gathers = bytes <= bucket_bytes || site->has_own_weights;
      blocks.push_back({.weights = gathers ? &weights.all() : nullptr, .room = bucket_bytes});
    }
    blocks.back().sites.push_back(site);
    blocks.back().room -= bytes;
  }
  return {sites.back()->outputs, [blocks = std::move(blocks)](Tensors values, Pass& pass) {
            for (const Block& block : blocks) {
              values = pass.options.shards && block.weights != nullptr
                           ? run_gathered(block, std::move(values), pass)
                           : run(block, std::move(values), pass);
            }
            return values;
          }};
}

}  // namespace stepgraph::layers
