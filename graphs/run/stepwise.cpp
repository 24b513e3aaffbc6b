#include "stepgraph/graphs/run/stepwise.h"

#include "stepgraph/graphs/run/calls.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

// A result keeps the memory that the call gave it, unless it lies otherwise than was recorded.
void take_results(Calls& calls, const Program& program, int node,
                  const std::vector<at::Tensor>& results, c10::Device device) {
  const std::vector<std::optional<View>>& views = program.nodes[node].results;
  for (size_t i = 0; i < std::min(views.size(), results.size()); ++i) {
    if (!views[i] || calls.storage(views[i]->buffer)) continue;
    const int64_t bytes = program.buffers[views[i]->buffer].bytes;
    const bool fits = results[i].defined() && view_of(results[i], views[i]->buffer) == *views[i] &&
                      static_cast<int64_t>(results[i].storage().nbytes()) >= bytes;
    calls.storage(views[i]->buffer) = fits ? results[i].storage() : new_storage(bytes, device);
  }
  calls.land(node, results);
}

}  // namespace

std::vector<c10::Storage> run_stepwise(const Program& program, std::vector<c10::Storage> storages,
                                       c10::Device device,
                                       const std::vector<at::Generator>& generators,
                                       const Salvage& salvage) {
  const std::vector<std::vector<Access>> touched = mapped(program.nodes, accesses);
  std::vector<int> last_user(program.buffers.size(), -1);
  for (int node = 0; node < std::ssize(touched); ++node) {
    for (const Access& access : touched[node]) last_user[access.buffer] = node;
  }
  for (const View& output : program.outputs) last_user[output.buffer] = -1;

  std::vector<uint64_t> starts(program.draws.size());
  for (size_t i = 0; i < starts.size(); ++i) starts[i] = generators[i].get_offset();
  const auto move_to = [&](size_t generator, int64_t offset) {
    at::Generator(generators[generator]).set_offset(starts[generator] + offset);
  };

  Calls calls(program, std::move(storages), device, generators);
  const auto outputs = [&] {
    return mapped(program.outputs, [&](const View& view) { return calls.storage(view.buffer); });
  };
  const auto run = [&](int node) {
    for_each_view(program.nodes[node].arguments, [&](const View& view) {
      c10::Storage& storage = calls.storage(view.buffer);
      if (!storage) storage = new_storage(program.buffers[view.buffer].bytes, device);
    });
    if (const std::optional<Draw>& draw = program.nodes[node].draw)
      move_to(draw->generator, draw->offset);
    take_results(calls, program, node, calls.call(node), device);
    for (const Access& access : touched[node]) {
      if (last_user[access.buffer] == node) calls.storage(access.buffer) = {};
    }
  };
  try {
    for (int node = 0; node < std::ssize(touched); ++node) run(node);
  } catch (...) {
    if (salvage) salvage(outputs());
    throw;
  }
  for (size_t i = 0; i < starts.size(); ++i) move_to(i, program.draws[i]);
  return outputs();
}

std::vector<float> evaluate(const Program& program, c10::Device device) {
  const std::vector<c10::Storage> outputs =
      run_stepwise(program, std::vector<c10::Storage>(program.buffers.size()), device, {});
  const at::Tensor values =
      tensor_on(outputs[0], program.outputs[0]).cpu().to(at::kFloat).contiguous();
  return {values.const_data_ptr<float>(), values.const_data_ptr<float>() + values.numel()};
}

}  // namespace stepgraph
