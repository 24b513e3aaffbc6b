#include "stepgraph/executor/follow/segment.h"

#include <algorithm>
#include <cstring>

#include <ATen/ATen.h>

#include "stepgraph/executor/compiler/capture.h"
#include "stepgraph/executor/compiler/check.h"
#include "stepgraph/executor/compiler/step_runs.h"
#include "stepgraph/executor/follow/stock_collectives.h"
#include "stepgraph/graphs/plan/heap.h"
#include "stepgraph/graphs/program/operators.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/program/views.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

// A tensor that has been replaced more often becomes an input, which the graph copies by itself.
constexpr int most_replacements = 64;

c10::Storage storage_at(const Window& window, int64_t bytes) {
  return borrowed(window.address(), bytes, window.storage->device());
}

// Kept buffers that no call wrote get memory too, and those of the host get their values there.
std::vector<c10::Storage> kept_storages(const Trace& trace, const std::vector<int>& ids,
                                        const std::vector<int>& outputs,
                                        std::vector<c10::Storage> made, c10::Device device) {
  std::vector<c10::Storage> kept;
  kept.reserve(ids.size());
  size_t next = 0;
  for (const int id : ids) {
    const Trace::Buffer& buffer = trace.buffers[id];
    const bool is_output = next < outputs.size() && outputs[next] == id;
    kept.push_back(is_output ? std::move(made[next++]) : new_storage(buffer.bytes, device));
    if (buffer.on_host) kept.back() = bytes_on(kept.back()).cpu().storage();
  }
  return kept;
}

std::vector<int> kept_buffers(const Trace& trace) {
  std::vector<int> ids = index_range(0, std::ssize(trace.buffers));
  std::erase_if(ids, [&](int id) { return !trace.buffers[id].kept; });
  return ids;
}

// Each buffer as a vector, in the type in which the program first sees it.
std::vector<View> as_vectors(const Program& program, size_t count) {
  std::vector<View> views(count, View{.buffer = -1});
  for (const Node& node : program.nodes) {
    for_each_view(node.arguments, [&](const View& view) {
      if (view.buffer >= std::ssize(views) || views[view.buffer].buffer >= 0) return;
      const int64_t bytes = program.buffers[view.buffer].bytes;
      const DType type = bytes % size_of(view.dtype) == 0 ? view.dtype : DType::u8;
      views[view.buffer] = contiguous_view(view.buffer, type, {bytes / size_of(type)});
    });
  }
  for (int id = 0; id < std::ssize(views); ++id) {
    if (views[id].buffer < 0)
      views[id] = contiguous_view(id, DType::u8, {program.buffers[id].bytes});
  }
  return views;
}

// Libraries leave parts of their scratch results unset, and so may a call that writes into `empty`.
void choose_bounds(Variant& variant) {
  const Program& program = variant.recorded.program;
  std::vector<bool> is_set(program.buffers.size());
  bool after_backward = false;
  for (const Node& node : program.nodes) {
    after_backward = after_backward || node.backward;
    const bool has_scratch = !node.backward && (has_trait(node.op, Trait::attention) ||
                                                has_trait(node.op, Trait::keeps_scratch));
    for (size_t i = 0; i < node.results.size(); ++i) {
      const std::optional<View>& result = node.results[i];
      if (!result) continue;
      is_set[result->buffer] = true;
      if ((has_scratch && i > 0) || result->bytes() != program.buffers[result->buffer].bytes)
        variant.uncompared.insert(result->buffer);
    }
    for_each_view(node.arguments, [&](const View& view) {
      if (!program.is_temporary(view.buffer) || is_set[view.buffer]) return;
      is_set[view.buffer] = true;
      if (view.bytes() != program.buffers[view.buffer].bytes)
        variant.uncompared.insert(view.buffer);
    });
    for (const Access& access : accesses(node)) {
      if (access.writes && after_backward) variant.from_backward.insert(access.buffer);
    }
  }
}

// An update follows the call that takes its settings.
void note_shrinks(Variant& variant, const std::vector<TraceProgram::NumberBuffer>& buffers,
                  const std::vector<int64_t>& numbers) {
  device::Settings settings{};
  for (const Node& node : variant.recorded.program.nodes) {
    if (node.op == own_calls::advance_op) {
      const auto found = std::ranges::find(buffers, own_calls::view_at(node, 1).buffer,
                                           &TraceProgram::NumberBuffer::buffer);
      settings = {};
      if (found != buffers.end())
        std::memcpy(&settings, &numbers[found->places[0]], sizeof(settings));
    }
    if (node.op != own_calls::Update::op) continue;
    for (const Argument& weight : own_calls::list_at(node, own_calls::Update::parameters)) {
      if (const c10::Storage& storage = variant.recorded.storages[weight.get<View>()->buffer])
        variant.shrinks[storage.data()] = shrink_of(settings);
    }
  }
}

}  // namespace

std::vector<int> external_buffers(const Trace& trace) {
  std::vector<int> ids = index_range(0, std::ssize(trace.buffers));
  std::erase_if(ids, [&](int id) { return !trace.buffers[id].external; });
  return ids;
}

bool can_capture(const KnownCall& call, c10::Device gpu) {
  const OnCompileStream on_compile_stream(gpu, OnCompileStream::Cache::keep);
  const Program alone = call.alone();
  Bindings bindings{.device = gpu};
  if (call.generator) bindings.generators = {*call.generator};
  try {
    prepare_calls(alone, gpu);
    survey_allocations(alone, bindings);
  } catch (const c10::OutOfMemoryError&) {
    // Ignore it: it says nothing of the call.
  } catch (const std::exception&) {
    static_cast<void>(cudaGetLastError());
    return false;
  }
  return true;
}

std::vector<c10::Storage> run_trace(const Trace& trace, const TraceArguments& arguments,
                                    c10::Device device, const Salvage& salvage) {
  const TraceProgram plain(trace, arguments.numbers, device);
  std::vector<c10::Storage> storages(plain.program.buffers.size());
  auto window = arguments.externals.begin();
  for (const int id : external_buffers(trace))
    storages[id] = storage_at(*window++, trace.buffers[id].bytes);
  const std::vector<int> ids = kept_buffers(trace);
  const auto salvage_kept = [&](std::vector<c10::Storage> made) {
    std::vector<c10::Storage> kept(ids.size());
    for (size_t i = 0; i < made.size(); ++i) {
      if (!trace.buffers[plain.outputs[i]].on_host)
        kept[std::ranges::lower_bound(ids, plain.outputs[i]) - ids.begin()] = std::move(made[i]);
    }
    if (salvage) salvage(std::move(kept));
  };
  return kept_storages(
      trace, ids, plain.outputs,
      run_stepwise(plain.program, std::move(storages), device, plain.generators, salvage_kept),
      device);
}

int64_t SegmentGraph::input_bytes(const Trace& trace, const std::vector<int>& inputs) {
  const std::vector<int> externals = external_buffers(trace);
  int64_t bytes = 0;
  for (const int input : inputs) bytes += aligned(trace.buffers[externals[input]].bytes);
  return bytes;
}

SegmentGraph::SegmentGraph(const Trace& trace, const TraceArguments& arguments,
                           const std::vector<int>& inputs, const std::vector<bool>& varies,
                           CompileOptions options, SharedMemory& memory)
    : trace_(trace),
      device_(*options.device),
      inputs_(inputs),
      compared_numbers_(arguments.numbers),
      kept_(kept_buffers(trace)),
      context_{.options = std::move(options),
               .device = device_,
               .arena = memory.arena,
               .gates = UpdateGuard::make_gates(device_),
               .is_alone = true} {
  const std::vector<int> externals = external_buffers(trace);
  const std::vector<int> input_buffers =
      mapped(inputs, [&](int place) { return externals[place]; });
  TraceProgram made(trace, arguments.numbers, device_, input_buffers, &varies);
  outputs_ = made.outputs;
  input_views_ = as_vectors(made.program, inputs.size());
  for (const int id : input_buffers) input_is_on_host_.push_back(trace.buffers[id].on_host);
  may_throw_ = device_.is_cpu() && std::ranges::any_of(made.program.nodes, [](const Node& node) {
                 return has_trait(node.op, Trait::checks_values);
               });

  auto variant = std::make_unique<Variant>();
  Recording recording{std::move(made.program)};
  recording.storages.resize(recording.program.buffers.size());
  for (int place = 0; place < std::ssize(externals); ++place) {
    if (std::ranges::binary_search(inputs, place)) continue;
    const Window& window = arguments.externals[place];
    const int id = externals[place];
    fixed_.push_back(
        {place, window.address(),
         Anchor::of(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(window.storage)),
         window.storage->data()});
    recording.storages[made.buffer_of[id]] = storage_at(window, trace.buffers[id].bytes);
  }
  // The comparison with eager runs the calls as they were made.
  context_.step = [this, storages = recording.storages, input_buffers](const Inputs& given) {
    const TraceProgram plain(trace_, compared_numbers_, device_, input_buffers);
    const AsIsParts parts(&context_.options.parts);
    std::vector<c10::Storage> all(plain.program.buffers.size());
    std::copy_n(storages.begin(), trace_.buffers.size(), all.begin());
    for (size_t i = 0; i < given.size(); ++i)
      all[i] = (input_is_on_host_[i] ? given[i].toTensor().cpu() : given[i].toTensor()).storage();
    std::vector<at::Tensor> outputs;
    for (c10::Storage& storage : run_stepwise(plain.program, all, device_, plain.generators))
      outputs.push_back(tensor_on(std::move(storage), plain.program.outputs[outputs.size()]));
    return outputs;
  };

  std::vector<bool> in_slot(arguments.numbers.size());
  numbers_.reserve(made.number_buffers.size());
  for (auto& [buffer, type, places] : made.number_buffers) {
    const at::Tensor tensor =
        at::zeros({std::ssize(places)}, at::dtype(to_scalar_type(type)).device(device_));
    recording.storages[buffer] = tensor.storage();
    variant->uncompared.insert(buffer);
    if (places.empty()) continue;
    for (const int place : places) in_slot[place] = true;
    const Numbers& added =
        numbers_.emplace_back(Numbers{places, std::vector<int64_t>(places.size())});
    variant->bindings.host_values.push_back({tensor, added.words.data()});
  }
  for (int place = 0; place < std::ssize(in_slot); ++place) {
    if (!in_slot[place]) frozen_.emplace_back(place, arguments.numbers[place]);
  }
  take_numbers(arguments);

  variant->outside = OutsideWatch(recording, recording);
  variant->outside.follow(recording.storages);
  variant->recorded = std::move(recording);
  variant->bindings.device = device_;
  variant->bindings.inputs = inputs.size();
  variant->bindings.written_inputs = written_inputs(variant->recorded.program);
  variant->bindings.generators = std::move(made.generators);
  variant->parts = context_.options.parts;
  choose_bounds(*variant);
  note_shrinks(*variant, made.number_buffers, arguments.numbers);
  place_inputs(*variant, memory);
  for (size_t i = 0; context_.options.check && i < inputs.size(); ++i)
    variant->inputs[i].copy_(given_input(arguments, i));
  DryRun::Uses ignored;
  const DryRun reaches_no_rank(ignored);
  const StockDryRun nor_through_torch;
  variant_ = build_variant(context_, std::move(variant));
  memory.arena = context_.arena;
}

void SegmentGraph::place_inputs(Variant& variant, SharedMemory& memory) const {
  variant.inputs.clear();
  variant.arguments = {};
  auto* const first = memory.inputs_for(input_bytes()).data_ptr<uint8_t>();
  int64_t start = 0;
  for (const View& view : input_views_) {
    c10::Storage& storage = variant.recorded.storages[view.buffer];
    storage = borrowed(first + start, view.bytes(), device_);
    variant.arguments.push_back(variant.inputs.emplace_back(tensor_on(storage, view)));
    start += aligned(view.bytes());
  }
}

at::Tensor SegmentGraph::given_input(const TraceArguments& arguments, size_t index) const {
  const View& view = input_views_[index];
  const at::Tensor given =
      tensor_on(storage_at(arguments.externals[inputs_[index]], view.bytes()), view);
  return input_is_on_host_[index] ? given.to(device_) : given;
}

void SegmentGraph::take_numbers(const TraceArguments& arguments) {
  for (auto& [places, words] : numbers_) {
    for (size_t i = 0; i < places.size(); ++i) words[i] = arguments.numbers[places[i]];
  }
}

bool SegmentGraph::can_take_place(const Window& window, const Fixed& fixed) {
  const c10::StorageImpl& old = *fixed.anchor->storage();
  const c10::Storage now(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(window.storage));
  return fixed.replacements < most_replacements && old.data() == fixed.anchored_at &&
         static_cast<const char*>(old.data()) + window.start == fixed.address && old.resizable() &&
         now.resizable() && old.nbytes() == now.nbytes() && old.device() == now.device() &&
         fixed.anchor->abandoned() && Anchor::of(now).use_count() == 1;
}

bool SegmentGraph::fit(const TraceArguments& arguments) {
  for (const auto& [place, value] : frozen_) {
    if (arguments.numbers[place] != value) return false;
  }
  const auto is_in_place = [&](const Fixed& fixed) {
    return arguments.externals[fixed.external].address() == fixed.address;
  };
  if (std::ranges::all_of(fixed_, is_in_place)) return true;
  for (const Fixed& fixed : fixed_) {
    if (!is_in_place(fixed) && !can_take_place(arguments.externals[fixed.external], fixed))
      return false;
  }
  for (Fixed& fixed : fixed_) {
    const Window& window = arguments.externals[fixed.external];
    const c10::Storage now(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(window.storage));
    if (!is_in_place(fixed)) {
      if (!can_take_place(window, fixed)) return false;
      const c10::Storage old(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(
          const_cast<c10::StorageImpl*>(fixed.anchor->storage())));
      bytes_on(old).copy_(bytes_on(now));
      old.set_data_ptr_noswap(now.set_data_ptr(old.set_data_ptr({nullptr, device_})));
      ++fixed.replacements;
    }
    fixed.anchor = Anchor::of(now);
    fixed.anchored_at = now.data();
  }
  return std::ranges::all_of(fixed_, is_in_place);
}

VerifyReport SegmentGraph::verify(const TraceArguments& arguments, int64_t steps,
                                  SharedMemory& memory) {
  take_numbers(arguments);
  compared_numbers_ = arguments.numbers;
  const StockDryRun reaches_no_rank;
  if (!is_ready()) capture(memory);
  const std::vector<at::Tensor> given =
      mapped(index_range(0, std::ssize(inputs_)), [&](int i) { return given_input(arguments, i); });
  return verify_variant(context_, *variant_, given, steps);
}

void SegmentGraph::release() {
  variant_->runner.reset();
  context_.arena = Arena(device_);
}

bool SegmentGraph::is_ready() const {
  if (!variant_->runner || variant_->collectives.empty()) return variant_->runner != nullptr;
  return is_dry_ == (DryRun::current() != nullptr) &&
         (is_stock_dry_ == StockDryRun::active() || !variant_->collectives.has_stock_groups());
}

Segments SegmentGraph::needs() const {
  Schedule schedule = variant_->plan.schedule;
  return place_memory(variant_->plan.program, schedule, variant_->survey).segments;
}

void SegmentGraph::capture(SharedMemory& memory) {
  place_inputs(*variant_, memory);
  Plan& plan = variant_->plan;
  plan.memory =
      place_memory(plan.program, plan.schedule, variant_->survey, memory.arena.segments());
  context_.arena = memory.arena;
  capture_again(context_, *variant_);
  is_dry_ = DryRun::current() != nullptr;
  is_stock_dry_ = StockDryRun::active();
  memory.arena = context_.arena;
}

std::vector<c10::Storage> SegmentGraph::launch(const TraceArguments& arguments) {
  take_numbers(arguments);
  Addresses inputs;
  std::vector<at::Tensor> uploads;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    inputs.push_back(input_is_on_host_[i]
                         ? uploads.emplace_back(given_input(arguments, i)).data_ptr()
                         : arguments.externals[inputs_[i]].address());
  }
  Addresses outputs;
  std::vector<c10::Storage> made = mapped(variant_->plan.program.outputs, [&](const View& view) {
    c10::Storage storage = new_storage(view.bytes(), device_);
    outputs.push_back(storage.mutable_data());
    return storage;
  });
  const AsIsParts parts(&variant_->parts);
  variant_->runner->run(inputs, outputs);
  return kept_storages(trace_, kept_, outputs_, std::move(made), device_);
}

}  // namespace stepgraph
