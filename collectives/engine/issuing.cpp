// How a collective reaches the device: eagerly, in a caller's capture, or in a compiled step.
#include <utility>

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

#include "stepgraph/collectives/engine/engine.h"
#include "stepgraph/collectives/engine/lanes.h"
#include "stepgraph/collectives/operations/staged.h"
#include "stepgraph/support/error.h"
#include "stepgraph/torch_compat/distributed.h"

namespace stepgraph {
namespace {

void order_after(cudaStream_t lane, c10::Stream origin, const CallOptions& options) {
  if (options.after_event != nullptr) {
    check_cuda(cudaStreamWaitEvent(lane, options.after_event), "ordering a collective");
    if (!options.after_stream) return;
  }
  if (!origin.device().is_cuda()) throw InputError("A collective on a GPU follows a CUDA stream.");
  const c10::DeviceGuard guard(origin.device());
  order_streams(c10::cuda::CUDAStream(origin), lane);
}

}  // namespace

void Engine::prepare(Operation& operation) const {
  check();
  if (is_stock() && operation.stock == nullptr) throw InputError(only_watches);
  operation.validate(device(), membership().rank, membership().size);
  if (!operation.timeout) operation.timeout = options_.timeout;
}

std::shared_ptr<Site> Engine::add_site(const Operation& operation, bool captured) const {
  Site site{.operation = std::string(operation.name()),
            .description = operation.str(membership().rank),
            .bytes = operation.bytes(),
            .whole_group = false,
            .timeout = *operation.timeout,
            .captured = captured,
            .on_host = !lanes_};
  if (const StockCollective* stock = operation.stock) {
    site.operation = stock->kind();
    site.description = stock->str();
    site.bytes = stock->bytes();
    site.whole_group = !stock->has_messages();
    site.peers = stock->peers();
  }
  for (const Transfer& transfer : operation.transfers) {
    if (is_point_to_point(transfer.kind)) site.peers.push_back(transfer.peer);
    site.whole_group = site.whole_group || !is_point_to_point(transfer.kind);
  }
  const StepScope* step = StepScope::current();
  if (step != nullptr && !captured) site.step = fmt::format("step {}", step->number());
  std::shared_ptr<Site> added = journal_->add(std::move(site));
  if (step != nullptr && step->reports()) journal_->collect(*added, 0, step->reports());
  return added;
}

std::shared_ptr<GraphHold> Engine::hold_for_graph(const Operation& operation) const {
  auto hold = std::make_shared<GraphHold>(journal_, add_site(operation, true));
  hold->kept = {backend_->hold(), std::make_shared<at::Tensor>(barrier_token_)};
  return hold;
}

std::shared_ptr<void> Engine::run_marked(const Operation& operation, const Site& site) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::Stream stream = current_stream(device());
  const auto mark = [&](int64_t tag) {
    if (lanes_) {
      lanes_->mark(c10::cuda::CUDAStream(stream), site.captured, tag);
    } else {
      journal_->mark(tag);
    }
  };
  std::shared_ptr<StagedOperation> staged;
  try {
    staged = std::make_shared<StagedOperation>(operation, membership().rank, membership().size,
                                               barrier_token_);
  } catch (...) {
    journal_->forget(site);
    throw;
  }
  // Profilers give a range the time from the first to the last kernel that its thread launches in
  // it. NCCL launches from a thread of its own, so it is the two marks that make that time right.
  at::RecordFunction record(at::RecordScope::USER_SCOPE);
  const std::string name = "stepgraph::" + site.operation;
  if (record.isActive()) record.before(name);
  nvtxRangePushA(name.c_str());
  const auto end_range = c10::make_scope_exit([] { nvtxRangePop(); });
  mark(site.start_tag());
  try {
    backend_->run(is_stock() ? operation : staged->plain(), stream);
  } catch (const std::exception& error) {
    if (is_stock() && !health_->failing()) {
      if (!site.captured) mark(site.end_tag());
      throw;  // as torch does, and the group goes on if it can
    }
    health_->raise(error.what());
    const std::string message = health_->message();
    if (!site.captured) mark(site.end_tag());
    throw CollectiveError(message);
  }
  staged->finish();
  mark(site.end_tag());
  return staged;
}

Work Engine::run_eagerly(const Operation& operation, const CallOptions& options) {
  const std::scoped_lock lock(issuing_);
  const c10::Stream origin = options.after_stream.value_or(current_stream(device()));
  const c10::StreamGuard on_stream(stream());
  if (lanes_) order_after(lanes_->eager(), origin, options);
  std::shared_ptr<Site> site = add_site(operation, false);
  run_marked(operation, *site);
  std::shared_ptr<StreamCompletion> completion = mark_end(completions_, stream(), std::move(site));
  if (lanes_) {
    watchdog_->watch({.marker = completion,
                      .kept = std::make_shared<std::vector<at::Tensor>>(operation.tensors())});
  }
  return Work(std::move(completion));
}

Work Engine::capture(const Operation& operation, c10::Stream origin, const CallOptions& options) {
  const std::scoped_lock lock(issuing_);
  const RelaxedCapture may_allocate;
  const c10::cuda::CUDAStream lane = lanes_->captured();
  const c10::StreamGuard on_stream(lane);
  order_after(lane, origin, options);
  const std::shared_ptr<GraphHold> hold = hold_for_graph(operation);
  hold->kept.push_back(std::make_shared<std::vector<at::Tensor>>(operation.tensors()));
  hold->gone = end_of_graph(lane);
  callers_graphs_.add(hold);
  hold->kept.push_back(run_marked(operation, *hold->site));
  leave_dangling(lane, c10::cuda::CUDAStream(origin));
  return Work(mark_captured_end(journal_, lane, hold->site));
}

Work Engine::submit(Operation operation, const CallOptions& options) {
  prepare(operation);
  const c10::Stream origin = options.after_stream.value_or(current_stream(device()));
  if (lanes_ && is_capturing(origin)) return capture(operation, origin, options);
  operation.bump_versions();
  return run_eagerly(operation, options);
}

Work Engine::stand_in() {
  return Work(mark_captured_end(journal_, current_stream(device()), nullptr));
}

void Engine::run_alone(const Operation& operation) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const StagedOperation staged(operation, membership().rank, membership().size, barrier_token_);
  run_locally(staged.plain(), membership().rank, membership().size);
  staged.finish();
}

void Engine::run_operator(Operation operation) {
  prepare(operation);
  const c10::Stream current = current_stream(device());
  StepScope* step = StepScope::current();
  if (step != nullptr && is_capturing(current)) {
    // The plan has chosen the stream, and owns the tensors.
    const std::scoped_lock lock(issuing_);
    const std::shared_ptr<GraphHold> hold = hold_for_graph(operation);
    step->keep(hold);
    run_marked(operation, *hold->site);
  } else {
    submit(std::move(operation), {}).wait();
  }
}

}  // namespace stepgraph
