#include "stepgraph/graphs/record/state_keeper.h"

#include <algorithm>
#include <exception>
#include <unordered_set>

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <fmt/format.h>

#include "stepgraph/graphs/record/host_watch.h"
#include "stepgraph/graphs/record/origins.h"
#include "stepgraph/support/error.h"
#include "stepgraph/torch_compat/autograd.h"

namespace stepgraph {

StateKeeper::StateKeeper(c10::Device device, const std::vector<at::Tensor>& parameters,
                         Constants& constants)
    : device_(device), constants_(constants) {
  keep_generator(at::globalContext().defaultGenerator(device));
  keep_generator(at::globalContext().defaultGenerator(at::kCPU));
  for (const at::Tensor& parameter : parameters) leaf(parameter);
}

StateKeeper::~StateKeeper() {
  for (const GeneratorState& state : generator_states_) {
    try {
      state.restore();
    } catch (const c10::Error&) {
      // Ignore it: only a GPU that has failed refuses, and that error is on its way.
    }
  }
  for (const auto& put_back : accumulators_) put_back();
}

StateKeeper::Leaf& StateKeeper::leaf(const at::Tensor& tensor) {
  const auto [entry, is_new] =
      leaf_index_.try_emplace(tensor.unsafeGetTensorImpl(), leaves_.size());
  if (is_new) leaves_.push_back({tensor, tensor.grad(), tensor.variable_data()});
  return leaves_[entry->second];
}

void StateKeeper::keep_generator(const at::Generator& generator) {
  if (std::ranges::count(generator_states_, generator, &GeneratorState::generator) > 0) return;
  if (generator.device().type() == device_.type()) generators_.push_back(generator);
  generator_states_.push_back(GeneratorState::of(generator));
}

void StateKeeper::check_device(const at::Tensor& tensor, const std::string& label) const {
  if (!tensor.defined() || tensor.is_cpu() || tensor.is_meta() || tensor.device() == device_)
    return;
  throw CompileError(fmt::format(
      "{} has a tensor on {}, and the step is being compiled for {}. Give example inputs on the "
      "step's device, or set `device` in the options.",
      label, tensor.device().str(), device_.str()));
}

void StateKeeper::note_argument(const at::Tensor& tensor, bool written, const std::string& label) {
  check_device(tensor, label);
  if (!tensor.defined() || !tensor.has_storage() || tensor.device() != device_) return;
  const c10::Storage& storage = tensor.storage();
  const int* made_in = made_in_run_.find(storage);
  if (made_in != nullptr && *made_in == run_) return;
  if (made_in != nullptr && written) {
    throw CompileError(fmt::format(
        "{} updates a tensor that the step made in an earlier run, so compiling would leave its "
        "own traces there. Run one eager step before compiling. If the tensor is an optimizer's, "
        "name the optimizer in `optimizers`.",
        label));
  }
  if (made_in != nullptr) carried_.push_back({storage.getWeakStorageImpl(), label});
  if (tensor.requires_grad() && tensor.is_leaf()) leaf(tensor);
  if (written || protects_all_) back_up(storage);
}

void StateKeeper::back_up(const c10::Storage& storage) {
  if (backups_.contains(storage.unsafeGetStorageImpl())) return;
  const at::Tensor bytes = bytes_on(storage);
  backups_.try_emplace(storage.unsafeGetStorageImpl(), bytes, bytes.clone());
}

void StateKeeper::protect(std::vector<at::Tensor> tensors, bool all_that_calls_take) {
  protected_ = std::move(tensors);
  protects_all_ = all_that_calls_take;
}

c10::ArrayRef<c10::IValue> StateKeeper::run_call(Call& call, const std::string& label) {
  std::vector<const c10::StorageImpl*> given;
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    const c10::IValue& argument = call.arguments()[i];
    if (argument.isGenerator()) keep_generator(argument.toGenerator());
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      note_argument(tensor, call.writes(i), label);
      if (tensor.defined() && tensor.has_storage()) {
        given.push_back(tensor.storage().unsafeGetStorageImpl());
        if (call.writes(i) && backups_.contains(given.back())) {
          writes_.try_emplace({given.back(), call.full_name()}, label);
        }
      }
    });
  }
  if (const at::Tensor tensor = accumulating_leaf(); tensor.defined()) {
    if (made_in_run_.find(tensor.storage()) == nullptr) leaf(tensor).receives = true;
  }

  const c10::ArrayRef<c10::IValue> results = call.run();
  if (call.is_bookkeeping()) return results;
  for (const at::Tensor& tensor : tensors_in(results)) {
    check_device(tensor, label);
    if (tensor.defined() && tensor.has_storage() &&
        std::ranges::find(given, tensor.storage().unsafeGetStorageImpl()) == given.end()) {
      made_in_run_.add(tensor.storage(), run_);
    }
  }
  return results;
}

// Returns whether a parameter had been given another storage.
bool StateKeeper::restore() {
  for (const auto& [storage, backup] : backups_) backup.first.copy_(backup.second);
  backups_.clear();
  bool rebound = false;
  for (Leaf& leaf : leaves_) {
    const at::Tensor& gradient = leaf.tensor.grad();
    if (gradient.defined() && gradient.has_storage() &&
        made_in_run_.find(gradient.storage()) != nullptr) {
      leaf.receives = true;  // assigned, as after autograd::grad
    }
    leaf.tensor.mutable_grad() = leaf.gradient;
    if (leaf.tensor.is_alias_of(leaf.data)) continue;
    leaf.tensor.set_data(leaf.data);
    rebound = true;
  }
  at::autocast::clear_cache();
  return rebound;
}

void StateKeeper::run(const std::function<void()>& step, const Interception::Observer& observe) {
  ++run_;
  carried_.clear();
  writes_.clear();
  // A caller's autocast cache would hand the step casts of weights that were made outside it.
  at::autocast::clear_cache();
  // An accumulator that an eager graph still holds belongs to another stream, outside any capture.
  for (size_t i = accumulators_.size(); i < leaves_.size(); ++i) {
    accumulators_.push_back(set_accumulator_aside(leaves_[i].tensor));
  }
  for (const at::Tensor& tensor : protected_) back_up(tensor.storage());
  StandIns stand_ins(device_, constants_, std::exchange(warming_, false));
  // The step may turn a refusal into another exception, as Python does, or swallow it.
  std::exception_ptr refusal;
  try {
    const Interception interception([&](Call& call) {
      try {
        if (stand_ins.before(call)) return;
        observe(call);
        stand_ins.after(call);
      } catch (const CompileError&) {
        if (!refusal) refusal = std::current_exception();
        throw;
      }
    });
    step();
    if (refusal) std::rethrow_exception(refusal);
  } catch (...) {
    restore();
    if (refusal) std::rethrow_exception(refusal);
    throw;
  }
  if (restore()) {
    throw CompileError(
        "The step gives a parameter new memory, as set_data does, and a graph reads fixed "
        "addresses. Change the parameter in place, with copy_ or sub_.");
  }
}

void StateKeeper::warm_up(const std::function<void()>& step) {
  Origins origins;
  HostWatch host(device_);
  warming_ = true;
  run(step, [&](Call& call) {
    const std::string label = origins.locate(call).label();
    host.before(call, label);
    run_call(call, label);
    host.after(call, label);
  });
  host.finish();
  check_carried();
  check_first_writes();
}

void StateKeeper::check_carried() const {
  for (const Carried& carried : carried_) {
    if (!carried.storage.expired()) continue;
    throw CompileError(fmt::format(
        "{} reads a tensor that the step replaces in each run, as in `mean = 0.9 * mean + x`. A "
        "graph reads fixed addresses: update the tensor in place, with copy_, lerp_ or the like. "
        "Compiling has replaced it too, so set it anew.",
        carried.reader));
  }
}

// A write that only the first run makes has been undone, and no replay would make it again.
void StateKeeper::check_first_writes() {
  if (run_ == 1) {
    std::unordered_set<const c10::StorageImpl*> gradients;
    for (const Leaf& leaf : leaves_) {
      if (!leaf.gradient.defined() || !leaf.gradient.has_storage()) continue;
      gradients.insert(leaf.gradient.storage().unsafeGetStorageImpl());
    }
    first_writes_ = writes_;
    std::erase_if(first_writes_,
                  [&](const auto& write) { return gradients.contains(write.first.first); });
  }
  for (const auto& [write, label] : first_writes_) {
    if (writes_.contains(write)) continue;
    throw CompileError(fmt::format(
        "{} changes a tensor in the step's first run and not in the next, and a graph freezes the "
        "host's branches. Run one eager step before compiling, or pass what decides this as an "
        "argument. Compiling has undone that change, and not what the host noted of it.",
        label));
  }
}

}  // namespace stepgraph
