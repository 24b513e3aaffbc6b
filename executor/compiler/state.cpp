#include "stepgraph/executor/compiler/state.h"

#include <map>
#include <mutex>

#include "stepgraph/graphs/passes/own_calls.h"
#include "stepgraph/graphs/torch/bridge.h"

namespace stepgraph::state {

std::vector<Item> state_of(const StepContext& context, const Variant& variant) {
  using own_calls::Update;
  const auto& [program, storages, tensors, scalars] = variant.recorded;
  std::map<int, Item> items;
  for (const Node& node : program.nodes) {
    for (size_t place = 0; place < node.arguments.size(); ++place) {
      for_each_view({node.arguments[place]}, [&](const View& view) {
        const Buffer& buffer = program.buffers[view.buffer];
        if (buffer.role != Buffer::Role::outside || !(view.written || context.options.as_is))
          return;
        const c10::Storage& storage = storages[view.buffer];
        const View whole{
            .dtype = view.dtype, .sizes = {buffer.bytes / size_of(view.dtype)}, .strides = {1}};
        Item& item = items[view.buffer];
        if (!item.tensor.defined()) {
          item = {variant.gradients.is_home(storage.data()) ? Kind::gradients : Kind::state,
                  "what " + node.label() + " changes", tensor_on(storage, whole)};
        }
        if (node.op == Update::op && place == Update::parameters) item.kind = Kind::updates;
        if (node.op == Update::op && place == Update::moments) item.kind = Kind::moments;
      });
    }
  }
  std::vector<Item> state;
  for (auto& [buffer, item] : items) {
    if (item.tensor.storage().data() != context.gates.storage().data())
      state.push_back(std::move(item));
  }
  for (const at::Tensor& tensor : context.options.hidden_state) {
    if (tensor.is_non_overlapping_and_dense() && !variant.outside.touches(tensor)) {
      state.push_back({Kind::state, "a tensor of hidden_state", tensor.variable_data()});
    }
  }
  return state;
}

std::vector<at::Tensor> states_of(const std::vector<at::Generator>& generators) {
  std::vector<at::Tensor> states;
  for (at::Generator generator : generators) {
    const std::scoped_lock lock(generator.mutex());
    states.push_back(generator.get_state());
  }
  return states;
}

void set_states(const std::vector<at::Generator>& generators,
                const std::vector<at::Tensor>& states) {
  for (size_t i = 0; i < states.size(); ++i) {
    at::Generator generator = generators[i];
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(states[i]);
  }
}

}  // namespace stepgraph::state
