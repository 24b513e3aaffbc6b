#include "stepgraph/executor/executor.h"

#include <algorithm>
#include <atomic>
#include <iostream>
#include <mutex>

#include <ATen/ATen.h>
#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>

#include "stepgraph/executor/common/failures.h"
#include "stepgraph/executor/common/ranks.h"
#include "stepgraph/executor/compiler/capture.h"
#include "stepgraph/executor/compiler/check.h"
#include "stepgraph/executor/compiler/step_runs.h"
#include "stepgraph/executor/compiler/variant.h"
#include "stepgraph/executor/follow/follower.h"
#include "stepgraph/executor/launch/launch_queue.h"
#include "stepgraph/executor/launch/recovery.h"
#include "stepgraph/graphs/record/call.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

c10::Device choose_device(const Inputs& example, const CompileOptions& options,
                          const std::vector<std::shared_ptr<AdoptedOptimizer>>& optimizers) {
  if (options.device) return usable_device(*options.device);
  for (const at::Tensor& tensor : example.tensors()) {
    if (tensor.defined() && !tensor.is_cpu()) return usable_device(tensor.device());
  }
  return optimizers.empty() ? c10::Device(at::kCPU) : usable_device(optimizers[0]->device());
}

StepContext make_context(StepFunction step, const Inputs& example, CompileOptions options) {
  if (options.warmups < 1 || options.run_ahead < 1) {
    throw InputError("The options `warmups` and `run_ahead` must be 1 or more.");
  }
  if (options.memory_budget.value_or(1) < 1)
    throw InputError("The option `memory_budget` is in bytes, and must be 1 or more.");
  if (options.check_every < 0) throw InputError("The option `check_every` must be 0 or more.");
  std::vector<std::shared_ptr<AdoptedOptimizer>> optimizers = options.adopted;
  for (torch::optim::Optimizer* optimizer : options.optimizers) {
    if (optimizer == nullptr) throw InputError("The option `optimizers` holds a null pointer.");
    optimizers.push_back(AdoptedOptimizer::of(*optimizer));
  }
  const c10::Device device = choose_device(example, options, optimizers);
  std::erase_if(options.hidden_state,
                [&](const at::Tensor& tensor) { return tensor.device() != device; });
  return {std::move(step),       std::move(options), device,
          std::move(optimizers), Arena(device),      UpdateGuard::make_gates(device)};
}

// The step was recorded on separate copies of its inputs, so a write through one name would not
// show through the other.
void refuse_shared_memory(const Variant& variant, const std::vector<at::Tensor>& inputs) {
  for (int i = 0; i < std::ssize(inputs); ++i) {
    bool shared = variant.outside.writes(inputs[i]);
    for (const int written : variant.bindings.written_inputs) {
      shared = shared || (written == i ? variant.outside.touches(inputs[i])
                                       : inputs[i].is_alias_of(inputs[written]));
    }
    if (shared) {
      throw InputError(fmt::format(
          "Tensor input {} shares memory with another tensor of the step, and the step writes to "
          "one of them. Pass a clone.",
          i));
    }
  }
}

// The input as the graph can read it: itself, or a copy in the graph's layout.
at::Tensor stage(const at::Tensor& input, const at::Tensor& own) {
  if (input.device() == own.device() && same_layout(input, own) && !input.is_conj() &&
      !input.is_neg()) {
    return input;
  }
  const bool pinned = own.is_cuda() && input.is_cpu();
  const auto options = pinned ? input.options().pinned_memory(true) : own.options();
  return at::empty_strided(own.sizes(), own.strides(), options).copy_(input);
}

}  // namespace

struct Executor::State {
  explicit State(StepContext made)
      : context(std::move(made)),
        queue(context.options.run_ahead),
        timing(context.options.timing) {}
  ~State() {
    // Replays that are stuck in a collective end when the watchdog aborts them.
    try {
      if (std::uncaught_exceptions() > 0 && queue.is_stuck()) {
        for (const auto& variant : variants) variant->collectives.give_up();
      }
      if (queue.outwait() && !failure) {
        guarded([&] { queue.drain(); });
        for (const auto& optimizer : context.optimizers) optimizer->settle_counts();
      }
    } catch (const std::exception&) {
      // Ignore it: what mattered was to set the optimizers' step counts right.
    }
    queue.hooks().flush();
  }

  // After a collective has failed, each call throws that error, with what became of the state.
  template <typename Action>
  auto guarded(const Action& action) -> decltype(action()) {
    if (failure) throw CollectiveError(*failure);
    try {
      return action();
    } catch (const CollectiveError& error) {
      if (!damage) damage = assess_queue(context, queue, steps, begun);
      failure = fmt::format("{}\n{}", error.what(), damage->str());
      throw CollectiveError(*failure);
    }
  }

  // The same for calls.
  void recovering(const std::function<void()>& action) const {
    try {
      action();
    } catch (const CollectiveError& error) {
      throw CollectiveError(fmt::format("{}\n{}", error.what(), follower->recover().str()));
    }
  }

  std::vector<std::shared_ptr<Communicator>> shared_communicators() const {
    std::vector<std::shared_ptr<Communicator>> all;
    for (const auto& variant : variants)
      std::ranges::copy(variant->collectives.shared(), std::back_inserter(all));
    std::ranges::sort(all, {}, &Communicator::id);
    all.erase(std::unique(all.begin(), all.end()), all.end());
    return all;
  }

  void refuse_nesting() const {
    if (DispatchHook::active() ||
        (context.device.is_cuda() &&
         is_capturing(c10::cuda::getCurrentCUDAStream(context.device.index())))) {
      throw CompileError(
          "An executor cannot be used inside a capture or inside another compiled step. Call the "
          "step's own function there.");
    }
  }

  Variant* prepared(const Inputs& inputs) const {
    if (const std::optional<size_t> found = selector.find(inputs)) return variants[*found].get();
    if (variants.empty())
      throw InputError("A replay needs a graph. Call prepare first, or call the executor itself.");
    throw InputError(selector.explain(inputs));
  }

  // Tensors that have got other memory since the last replay may need a new capture.
  void follow_tensors(Variant& variant) {
    if (!variant.outside.check() && variant.runner) return;
    queue.drain();
    capture_again(context, variant);
  }

  Replay replay(const Inputs& inputs) {
    const c10::DeviceGuard on_device(context.device);
    Variant* variant = prepared(inputs);
    const std::vector<at::Tensor> given = inputs.tensors();
    refuse_nesting();
    const bool ends_step = !source || source->ends_step(inputs);
    for (const auto& each : variants) {  // a step that cannot end does not begin
      if (each.get() == variant || !ends_step) each->collectives.check();
    }
    if (const int64_t every = context.options.check_every;
        every > 0 && (replays + 1) % every == 0) {
      queue.drain();
      prepare_optimizers(context);
      follow_tensors(*variant);
      check_recording(context, *variant);
    }

    const bool timed = timing;
    std::shared_ptr<ReplayEvents> events = queue.admit(context.device, timed);
    follow_tensors(*variant);
    refuse_shared_memory(*variant, given);
    std::vector<at::Tensor> staged;
    staged.reserve(given.size());
    for (size_t i = 0; i < given.size(); ++i) staged.push_back(stage(given[i], variant->inputs[i]));
    std::vector<at::Tensor> outputs = make_outputs(variant->plan.program, context.device);
    bool moved = variant->gradients.before_replay();
    if (source && ends_step) source->begin_step();
    for (const auto& optimizer : context.optimizers) moved = optimizer->pull() || moved;
    if (moved) follow_tensors(*variant);
    variant->copies.before_replay();

    events->begin(replays + 1, variant->collectives, timed);
    if (context.device.is_cuda()) {
      launch(*variant, events, staged, outputs);
    } else {
      const auto start = Clock::now();
      run_on_cpu(*variant, *events, staged, outputs);
      if (timed) events->cpu_time = Clock::now() - start;
    }
    ++replays;
    if (ends_step) ++steps;
    begun = ends_step ? nullptr : variant;
    gates += variant->gates;
    variant->gradients.after_replay();
    for (const auto& [optimizer, updated] : variant->updates) optimizer->push(updated);
    variant->outside.note_writes();
    variant->copies.after_replay();
    for (const int i : variant->bindings.written_inputs) {
      if (staged[i].is_same(given[i])) continue;
      if (staged[i].is_cpu()) events->synchronize();
      given[i].copy_(staged[i]);
    }
    return {std::move(events), std::move(outputs)};
  }

  void run_on_cpu(Variant& variant, const ReplayEvents& events,
                  const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs) {
    const StepScope scope = variant.collectives.scope(steps + 1, events.reports);
    const AsIsParts parts(&variant.parts);
    try {
      variant.runner->run(addresses_of(inputs), addresses_of(outputs));
    } catch (const CollectiveError&) {
      damage = assess_stopped_run(context, variant, steps + 1, gates);
      throw;
    }
  }

  void launch(Variant& variant, const std::shared_ptr<ReplayEvents>& events,
              const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs) {
    const auto stream = c10::cuda::getCurrentCUDAStream();
    if (events->start) check_cuda(cudaEventRecord(events->start.get(), stream), "timing a replay");
    variant.collectives.before_launch(events->reports);
    variant.runner->run(addresses_of(inputs), addresses_of(outputs));
    check_cuda(cudaEventRecord(events->end.get(), stream), "launching a replay");
    std::vector<at::Tensor> pinned;
    std::ranges::copy_if(inputs, std::back_inserter(pinned), &at::Tensor::is_cpu);
    queue.push({events, &variant, steps + 1, std::move(pinned)});
    if (!variant.collectives.empty()) variant.collectives.watch(events, steps + 1);
  }

  std::shared_ptr<BatchSource> source;  // first, since it may own the optimizers
  StepContext context;
  std::vector<std::unique_ptr<Variant>> variants;
  Selector selector;
  std::unique_ptr<Follower> follower;  // once it has been called
  LaunchQueue queue;
  Inputs last_inputs;
  int64_t replays = 0;
  int64_t steps = 0;               // fewer where a step takes several batches
  int64_t gates = 0;               // in the replays
  const Variant* begun = nullptr;  // the last micro-batch, until its step ends
  std::optional<Damage> damage;
  std::optional<std::string> failure;
  std::atomic<bool> timing;
  std::recursive_mutex mutex;  // recursive, so that a step that calls its executor gets an error
};

Executor::Executor(StepFunction step, const Inputs& example, CompileOptions options)
    : state_(std::make_unique<State>(make_context(std::move(step), example, std::move(options)))) {
  prepare(example);
  state_->last_inputs = example;
}

Executor::Executor(std::unique_ptr<State> state) : state_(std::move(state)) {}

Executor Executor::following(StepFunction step, CompileOptions options) {
  return Executor(std::make_unique<State>(make_context(std::move(step), {}, std::move(options))));
}

Outputs Executor::operator()(const Inputs& inputs) {
  if (state_->source) return Outputs(inputs.size() == 0 ? replay() : replay(inputs));
  const std::scoped_lock lock(state_->mutex);
  if (!state_->follower)
    state_->follower = std::make_unique<Follower>(state_->context.options, false);
  Follower& follower = *state_->follower;
  follower.set_timing(state_->timing);
  Replay handle = follower.with_handle([&] {
    std::vector<at::Tensor> outputs;
    const auto step = [&] { outputs = state_->context.step(inputs); };
    follower.can_call() ? state_->recovering([&] { follower.call(step, inputs.tensors()); })
                        : step();
    return outputs;
  });
  if (const std::optional<std::string> warning = follower.take_warning())
    std::cerr << "stepgraph: " + *warning + "\n";
  return Outputs(std::move(handle));
}

Stats Executor::stats() const {
  const std::scoped_lock lock(state_->mutex);
  Stats stats = state_->follower ? state_->follower->stats() : Stats();
  stats.replayed += state_->replays;
  stats.captures += std::ssize(state_->variants);
  return stats;
}

Executor::~Executor() = default;
Executor::Executor(Executor&&) noexcept = default;
Executor& Executor::operator=(Executor&&) noexcept = default;

void Executor::take_batches_from(std::shared_ptr<BatchSource> source) {
  const std::scoped_lock lock(state_->mutex);
  state_->source = std::move(source);
  state_->last_inputs = {};
}

void Executor::prepare(const Inputs& example) {
  const std::scoped_lock lock(state_->mutex);
  if (StepContext& context = state_->context; state_->variants.empty())
    context =
        make_context(context.step, example, context.options);  // the example may name the device
  state_->refuse_nesting();
  // Where the inputs are new to one rank alone, the others compile along, so that all can compare.
  const bool is_new = !state_->selector.find(example);
  if (!any_rank(is_new, state_->shared_communicators())) return;
  synchronize();
  for (const auto& variant : state_->variants) variant->outside.check();
  std::unique_ptr<Variant> variant = compile_variant(state_->context, example);
  if (!is_new) return;
  state_->selector.add(variant->signature, state_->variants.size());
  state_->variants.push_back(std::move(variant));
}

Replay Executor::replay(const Inputs& inputs) {
  const std::scoped_lock lock(state_->mutex);
  try {
    Replay replay = state_->guarded([&] { return state_->replay(inputs); });
    if (!state_->source && &inputs != &state_->last_inputs) state_->last_inputs = inputs;
    return replay;
  } catch (...) {
    rethrow_as_own("replaying the step");
  }
}

Replay Executor::replay() {
  const std::scoped_lock lock(state_->mutex);
  if (!state_->source) return replay(state_->last_inputs);
  while (true) {
    const Inputs inputs = state_->source->next_inputs();
    Replay launched = replay(inputs);
    if (state_->source->ends_step(inputs)) return launched;
  }
}

void Executor::synchronize() {
  const std::scoped_lock lock(state_->mutex);
  if (state_->follower) state_->recovering([&] { state_->follower->synchronize(); });
  state_->guarded([&] { state_->queue.drain(); });
  for (const auto& optimizer : state_->context.optimizers) optimizer->settle_counts();
}

int64_t Executor::whole_steps() {
  const std::scoped_lock lock(state_->mutex);
  const int64_t calls = state_->follower ? state_->follower->whole_steps() : 0;
  try {
    synchronize();
    return calls + state_->steps;
  } catch (const CollectiveError&) {
    if (!state_->damage->torn.empty()) throw Error(state_->damage->str());
    return calls + state_->damage->whole_steps;
  }
}

VerifyReport Executor::verify(int64_t steps) {
  const std::scoped_lock lock(state_->mutex);
  return verify(state_->source ? state_->source->examples()[0] : state_->last_inputs, steps);
}

VerifyReport Executor::verify(const Inputs& inputs, int64_t steps) {
  if (steps < 1) throw InputError("verify needs 1 or more steps to compare.");
  const std::scoped_lock lock(state_->mutex);
  const c10::DeviceGuard on_device(device());
  Variant& variant = *state_->prepared(inputs);
  state_->refuse_nesting();
  synchronize();
  try {
    prepare_optimizers(state_->context);
    state_->follow_tensors(variant);
    return verify_variant(state_->context, variant, inputs.tensors(), steps);
  } catch (...) {
    rethrow_as_own("verifying the step");
  }
}

std::string Executor::explain(size_t variant) const {
  const std::scoped_lock lock(state_->mutex);
  if (state_->variants.empty())
    return state_->follower ? state_->follower->explain() : Stats().str();
  const CompileOptions& options = state_->context.options;
  std::string text = describe(plan(variant));
  if (options.as_is) text += "The step is captured as it is, with no passes.\n";
  if (const size_t count = state_->context.constants.size(); count > 0) {
    text += fmt::format("Tensors that the step builds on the host, now constants: {}.\n", count);
  }
  return text + (options.check ? "One replay was compared with eager while compiling.\n"
                               : "No replay was compared with eager while compiling.\n");
}

int64_t Executor::skipped_updates() const {
  const std::scoped_lock lock(state_->mutex);
  state_->guarded([&] { state_->queue.drain(); });
  int64_t count = 0;
  for (const auto& optimizer : state_->context.optimizers)
    count += optimizer->skipped().item<int64_t>();
  return count;
}

Timeline Executor::timeline(size_t variant) {
  const std::scoped_lock lock(state_->mutex);
  plan(variant);
  synchronize();
  return timeline_of(*state_->variants[variant]);
}

void Executor::between_replays(const std::function<bool()>& change) {
  const std::scoped_lock lock(state_->mutex);
  synchronize();
  if (!change()) return;
  state_->selector = {};
  state_->variants.clear();
  for (const Inputs& example : state_->source->examples()) prepare(example);
}

void Executor::enable_timing() {
  state_->timing = true;
}

void Executor::disable_timing() {
  state_->timing = false;
}

c10::Device Executor::device() const {
  return state_->variants.empty() && state_->follower ? state_->follower->device()
                                                      : state_->context.device;
}

int64_t Executor::captures() const {
  return stats().captures;
}

const Plan& Executor::plan(size_t variant) const {
  const std::scoped_lock lock(state_->mutex);
  if (variant >= state_->variants.size()) {
    throw InputError(fmt::format("There is no variant {}: the executor has {}.", variant,
                                 state_->variants.size()));
  }
  return state_->variants[variant]->plan;
}

BatchSource* Executor::batch_source() const {
  return state_->source.get();
}

}  // namespace stepgraph
