#include <algorithm>

#include <ATen/ops/empty.h>

#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/run/calls.h"
#include "stepgraph/graphs/run/runner.h"
#include "stepgraph/torch_compat/allocator_hook.h"
#include "stepgraph/torch_compat/capture.h"

namespace stepgraph {
namespace {

std::vector<Allocation> survey_call(const Program& program, const Calls& calls, int node) {
  std::vector<Allocation> allocations;
  std::vector<const void*> addresses;
  const AllocatorHook hook([&](size_t bytes, c10::Allocator& torch) {
    c10::DataPtr memory = torch.allocate(bytes);
    allocations.push_back({static_cast<int64_t>(bytes)});
    addresses.push_back(memory.get());
    return memory;
  });
  const std::vector<at::Tensor> results = calls.call(node);

  const auto& views = program.nodes[node].results;
  for (size_t i = 0; i < std::min(views.size(), results.size()); ++i) {
    if (!views[i] || !results[i].defined()) continue;
    // Scratch that the call has freed may have had the same address.
    const auto last = std::find(addresses.rbegin(), addresses.rend(), results[i].storage().data());
    if (last == addresses.rend()) continue;
    Allocation& allocation = allocations[addresses.rend() - last - 1];
    if (allocation.bytes <= program.buffers[views[i]->buffer].bytes) {
      allocation.buffer = views[i]->buffer;
    }
  }
  return allocations;
}

}  // namespace

Survey survey_allocations(const Program& program, const Bindings& bindings) {
  // Nothing executes, so all temporaries can lie on one block.
  int64_t largest = 0;
  for (int id = 0; id < std::ssize(program.buffers); ++id) {
    if (program.is_temporary(id)) largest = std::max(largest, program.buffers[id].bytes);
  }
  const at::Tensor block = at::empty({largest}, at::dtype(at::kByte).device(bindings.device));
  std::vector<void*> addresses(program.buffers.size(), block.data_ptr());
  for (int id = 0; id < std::ssize(addresses); ++id) {
    if (!program.is_temporary(id)) addresses[id] = bindings.storages[id].mutable_data();
  }
  const Calls calls(program, addresses, bindings.device, bindings.generators);

  const auto stream = c10::cuda::getCurrentCUDAStream(bindings.device.index());
  const at::Tensor words = generator_words(bindings.generators.size(), bindings.device);
  GraphPool pool(bindings.device.index());
  const StreamCapture capture(stream, pool, bindings.generators, words);
  Survey survey(program.nodes.size());
  for (int node = 0; node < std::ssize(survey); ++node) {
    // Each call then asks for its own workspace, and the plan places that like any scratch.
    drop_cublas_workspaces(stream);
    if (program.nodes[node].effect == Effect::collective) continue;
    // It may allocate and free many times, which the graph's private pool serves better.
    if (program.nodes[node].op == own_calls::as_is_op) continue;
    survey[node] = survey_call(program, calls, node);
  }
  drop_cublas_workspaces(stream);
  return survey;
}

}  // namespace stepgraph
