#include "stepgraph/executor/compiler/weight_copies.h"

#include <set>

#include <ATen/ATen.h>

#include "stepgraph/graphs/passes/own_calls.h"
#include "stepgraph/graphs/torch/bridge.h"

namespace stepgraph {

WeightCopies::WeightCopies(const Program& program, Bindings& bindings,
                           const std::vector<std::shared_ptr<AdoptedOptimizer>>& optimizers) {
  using own_calls::Update;
  bindings.storages.resize(program.buffers.size());
  std::set<const void*> sources;
  for (const Node& node : program.nodes) {
    if (node.op != Update::op) continue;
    const Argument::List& copies = own_calls::list_at(node, Update::copies);
    for (size_t i = 0; i < copies.size(); ++i) {
      const View* copy = copies[i].get<View>();
      if (copy == nullptr) continue;
      c10::Storage& storage = bindings.storages[copy->buffer];
      if (!storage) {
        storage = at::empty({program.buffers[copy->buffer].bytes},
                            at::dtype(at::kByte).device(bindings.device))
                      .storage();
      }
      const View& source = *own_calls::list_at(node, Update::parameters)[i].get<View>();
      copies_.emplace_back(tensor_on(storage, *copy),
                           tensor_on(bindings.storages[source.buffer], source));
      sources.insert(bindings.storages[source.buffer].data());
    }
  }
  for (const auto& optimizer : optimizers) {
    std::ranges::copy_if(
        optimizer->parameters(), std::back_inserter(parameters_),
        [&](const at::Tensor& parameter) { return sources.contains(parameter.storage().data()); });
  }
}

// Counters only rise, so their sum tells whether any has.
int64_t WeightCopies::current_version() const {
  int64_t sum = 0;
  for (const at::Tensor& parameter : parameters_) sum += parameter._version();
  return sum;
}

void WeightCopies::before_replay() const {
  if (version_ == current_version()) return;
  for (const auto& [copy, source] : copies_) copy.copy_(source);
}

}  // namespace stepgraph
