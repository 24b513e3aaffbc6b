#include "stepgraph/executor/compiler/state.h"

#include <map>

#include <c10/cuda/CUDAStream.h>
#include <fmt/format.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/executor/optim/adopted.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/text.h"

namespace stepgraph::state {
namespace {

// Where each fills its buffer, they have one layout, and so lie alike in memory.
void pair_moments(const Program& program, const Node& update, std::map<int, int>& first_moments) {
  using own_calls::Update;
  const Argument::List& weights = own_calls::list_at(update, Update::parameters);
  const Argument::List& moments = own_calls::list_at(update, Update::moments);
  const auto fills = [&](const View& view) {
    return view.bytes() == program.buffers[view.buffer].bytes;
  };
  for (size_t i = 0; !moments.empty() && i < weights.size(); ++i) {
    const View& weight = *weights[i].get<View>();
    const View& moment = *moments[i * (moments.size() / weights.size())].get<View>();
    if (fills(weight) && fills(moment)) first_moments[weight.buffer] = moment.buffer;
  }
}

// By the addresses of the weights' storages.
std::map<const void*, double> shrinks_of(const StepContext& context, const Variant& variant) {
  std::map<const void*, double> shrinks = variant.shrinks;
  for (const auto& optimizer : context.optimizers) {
    const std::vector<at::Tensor> weights = optimizer->parameters();
    for (size_t i = 0; i < weights.size(); ++i)
      shrinks[weights[i].storage().data()] = optimizer->shrink(i);
  }
  return shrinks;
}

}  // namespace

std::vector<Item> state_of(const StepContext& context, const Variant& variant) {
  using own_calls::Update;
  const auto& [program, storages, tensors, scalars] = variant.recorded;
  std::map<int, Item> items;
  std::map<int, int> first_moments;  // by the buffers of their weights
  for (const Node& node : program.nodes) {
    if (node.op == Update::op) pair_moments(program, node, first_moments);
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
          item = {variant.gradients.is_buffer(storage.data()) ||
                          variant.from_backward.contains(view.buffer)
                      ? Kind::gradients
                      : Kind::state,
                  fmt::format("the tensor of shape {} that {} changes", format_shape(view.sizes),
                              node.label()),
                  tensor_on(storage, whole)};
        }
        if (node.op == Update::op && place == Update::parameters) item.kind = Kind::updates;
        if (node.op == Update::op && place == Update::moments) item.kind = Kind::moments;
      });
    }
  }
  std::vector<Item> state;
  std::map<int, size_t> places;
  for (auto& [buffer, item] : items) {
    if (item.tensor.storage().data() == context.gates.storage().data()) continue;
    item.is_compared = !variant.uncompared.contains(buffer);
    places[buffer] = state.size();
    state.push_back(std::move(item));
  }
  const std::map<const void*, double> shrinks = shrinks_of(context, variant);
  for (const auto& [weight, moment] : first_moments) {
    if (!places.contains(weight) || !places.contains(moment)) continue;
    Item& item = state[places[weight]];
    item.moment = places[moment];
    if (const auto found = shrinks.find(storages[weight].data()); found != shrinks.end())
      item.shrink = found->second;
  }
  for (const at::Tensor& tensor : context.options.hidden_state) {
    if (tensor.is_non_overlapping_and_dense() && !variant.outside.touches(tensor)) {
      state.push_back({Kind::state, "a tensor of hidden_state", tensor.variable_data()});
    }
  }
  return state;
}

void launch_aside(Variant& variant, const std::vector<at::Tensor>& inputs,
                  const std::vector<at::Tensor>& outputs) {
  const AsIsParts parts(&variant.parts);
  variant.collectives.before_launch(nullptr);
  variant.runner->run(addresses_of(inputs), addresses_of(outputs));
}

void await_launches(const StepContext& context, const Variant& variant, const std::string& what) {
  if (context.device.is_cuda()) {
    const auto stream = c10::cuda::getCurrentCUDAStream();
    for (const auto& group : variant.collectives.shared()) group->watch(stream, what);
    stream.synchronize();
  }
  variant.collectives.check();
}

}  // namespace stepgraph::state
