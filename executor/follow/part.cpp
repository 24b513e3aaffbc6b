#include "stepgraph/executor/follow/part.h"

#include <algorithm>
#include <bit>

#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>

#include "stepgraph/executor/follow/bad_indices.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/torch_compat/autograd.h"

namespace stepgraph {
namespace {

// A replay compares every weight's sizes, which are too few to repay a call of memcmp.
bool are_equal(c10::IntArrayRef now, const at::DimVector& then) {
  if (now.size() != then.size()) return false;
  int64_t difference = 0;
  for (size_t i = 0; i < now.size(); ++i) difference |= now.data()[i] ^ then.data()[i];
  return difference == 0;
}

void bump_version(const at::Tensor& tensor, int64_t times) {
  c10::TensorImpl& own = *tensor.unsafeGetTensorImpl();
  if (times == 1) return own.bump_version();
  c10::VariableVersion shared = own.version_counter();
  shared.set_version(static_cast<uint32_t>(shared.current_version() + times));
}

// So that a change in place shows in what was saved for backward.
at::Tensor with_version_of(const at::Tensor& origin, at::Tensor alias) {
  alias.unsafeGetTensorImpl()->set_version_counter(origin.unsafeGetTensorImpl()->version_counter());
  return alias;
}

}  // namespace

Appearance Appearance::of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {true,
          Layout::of(tensor),
          tensor.dtype(),
          tensor.key_set(),
          tensor.device(),
          tensor.requires_grad()};
}

bool Appearance::describes(const at::Tensor& tensor) const {
  if (!defined || !tensor.defined()) return defined == tensor.defined();
  const c10::TensorImpl& own = *tensor.unsafeGetTensorImpl();
  return own.key_set() == keys && own.dtype() == type && own.device() == device &&
         are_equal(own.sizes(), layout.sizes) && are_equal(own.strides(), layout.strides) &&
         own.requires_grad() == requires_grad;
}

const at::Tensor& Part::tensor_of(int source, std::span<const at::Tensor> arguments) const {
  return source < std::ssize(arguments) ? arguments[source] : sources_[source].tensor;
}

bool Part::is_stale() const {
  return std::ranges::any_of(std::span(sources_).subspan(arguments_), [](const Source& source) {
    return storage_of(source.tensor) != source.storage.unsafeGetStorageImpl();
  });
}

bool Part::fits(std::span<const at::Tensor> arguments) const {
  if (arguments.size() != arguments_) return false;
  for (int i = 0; i < std::ssize(sources_); ++i) {
    const Source& source = sources_[i];
    const at::Tensor& tensor = tensor_of(i, arguments);
    if (!source.appearance.describes(tensor)) return false;
    if (i >= std::ssize(arguments)) {
      if (storage_of(tensor) != source.storage.unsafeGetStorageImpl() ||
          tensor.storage_offset() != source.appearance.layout.offset ||
          (source.storage && (source.storage.nbytes() == 0) != source.is_empty)) {
        return false;
      }
    } else if (i < static_cast<int>(visible_arguments_)) {
      const auto found = reached_.find(tensor.unsafeGetTensorImpl());
      const auto same =
          std::ranges::find_if(arguments, [&](auto& each) { return each.is_same(tensor); });
      if ((found != reached_.end() ? found->second : same - arguments.begin()) != source.same_as)
        return false;
    }
    if (source.watches_gradient &&
        (gradient_hook_of(tensor) != source.hook ||
         (sees_gradients_ && !source.gradient.describes(gradient_of(tensor))))) {
      return false;
    }
  }
  return Modes::current() == modes_ &&
         (current_gpu_ < 0 || current_gpu_ == c10::cuda::current_device());
}

Window Part::window_of(const Place& place, std::span<const at::Tensor> arguments) const {
  const at::Tensor& source = tensor_of(place.source, arguments);
  const at::Tensor& tensor = place.in_gradient ? gradient_of(source) : source;
  return {tensor.storage().unsafeGetStorageImpl(),
          tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize()) + place.shift};
}

bool Part::bind(std::span<const at::Tensor> arguments) {
  for (const int i : moving_) {
    const std::vector<Place>& places = externals_[i].places;
    const Window& window = bound_.externals[i] = window_of(places[0], arguments);
    for (const Place& place : std::span(places).subspan(1)) {
      const Window other = window_of(place, arguments);
      if (other.storage != window.storage || other.start != window.start) return false;
    }
  }
  return true;
}

// A graph takes its buffers to lie apart, wherever it writes one.
bool Part::has_aliases() const {
  for (const int i : moving_) {
    const Window& own = bound_.externals[i];
    if (own.storage->resizable() && c10::raw::intrusive_ptr::use_count(own.storage) == 1 &&
        externals_[i].places.size() == 1 && externals_[i].places[0].in_gradient) {
      continue;
    }
    const auto* start = static_cast<const char*>(own.address());
    for (int j = 0; j < std::ssize(externals_); ++j) {
      if (j == i || !(externals_[i].written || externals_[j].written)) continue;
      if (bound_.externals[j].storage != own.storage && own.storage->resizable()) continue;
      const auto* other = static_cast<const char*>(bound_.externals[j].address());
      if (start < other + externals_[j].bytes && other < start + externals_[i].bytes) return true;
    }
  }
  return false;
}

// In the order in which the host read them, since a later one may be safe only after an earlier.
bool Part::conditions_hold(const Tape& tape) const {
  return std::ranges::all_of(checks_, [&](const Check& check) {
    std::vector<Window> externals;
    for (const auto& [index, shift] : check.places) {
      const auto& [storage, start] = bound_.externals[index];
      if (tape.writes(storage)) return false;
      externals.push_back({storage, start + shift});
    }
    return check.condition.evaluate(externals, device_) == check.condition.answer;
  });
}

bool Part::takes_its_branches(Follower& follower, std::span<const at::Tensor> arguments) {
  const auto lock = Follower::lock_tapes();
  if (!fits(arguments)) return false;
  bool draws_alike = false;
  draws_.repeat([&] {
    draws_alike = true;
    return false;  // so that the generator goes back
  });
  if (!draws_alike) return false;
  return checks_.empty() || (bind(arguments) && (device_.is_cpu() || follower.enter_stream()) &&
                             !has_aliases() && conditions_hold(follower.tape_));
}

void Part::set_settings(size_t update, std::span<const double> settings) {
  for (size_t i = 0; i < settings.size(); ++i)
    bound_.numbers.at(updates_.at(update).settings + i) = std::bit_cast<int64_t>(settings[i]);
}

// Other graphs are undone when they throw, but what has been sent to other ranks cannot be.
bool Part::meets_bad_index() const {
  const auto checks = [](const Trace::Entry& entry) { return entry.call->facts->checks_values; };
  const Trace& trace = segment_->trace;
  if (device_.is_cuda() || !segment_->has_collectives ||
      std::ranges::none_of(trace.entries, checks))
    return false;
  const auto lock = Follower::lock_tapes();
  Tape trial;
  const std::vector<c10::Storage> kept =
      trial.add(trace, bound_.externals, bound_.numbers, device_);
  const auto stop_watching = c10::make_scope_exit([&] { trial.take(); });
  return has_bad_index(trial, {});
}

void Part::take_counts() {
  for (const Follower::Update& update : updates_) {
    for (size_t i = 0; i < update.steps.size(); ++i) {
      bound_.numbers[update.counts + i] =
          static_cast<int64_t>(*static_cast<const float*>(update.steps[i].const_data_ptr()));
    }
  }
}

at::Tensor Part::make(const Made& made, const std::vector<c10::Storage>& kept,
                      std::span<const at::Tensor> arguments) const {
  switch (made.kind) {
    case Made::Kind::undefined:
      return {};
    case Made::Kind::source:
      return tensor_of(made.index, arguments);
    case Made::Kind::view_of_source: {
      const at::Tensor& source = tensor_of(made.index, arguments);
      View view = made.view;
      view.offset += source.storage_offset();
      return with_version_of(source, tensor_on(source.storage(), view));
    }
    case Made::Kind::unset:
      return tensor_on(new_storage(made.view.extent(), at::kCPU), made.view);
    case Made::Kind::kept:
      break;
  }
  at::Tensor tensor = tensor_on(kept[made.index], made.view);
  if (!made.history.empty()) give_spent_history(tensor, made.history);
  return tensor;
}

Part::Results Part::finish(const std::vector<c10::Storage>& kept,
                           std::span<const at::Tensor> arguments) const {
  for (const Follower::Update& update : updates_) {
    for (const at::Tensor& step : update.steps) ++*static_cast<float*>(step.mutable_data_ptr());
  }
  for (const auto [source, in_gradient, times] : bumps_) {
    const at::Tensor& tensor = tensor_of(source, arguments);
    bump_version(in_gradient ? gradient_of(tensor) : tensor, times);
  }
  for (const auto& [source, made] : gradients_)
    tensor_of(source, arguments).mutable_grad() = make(made, kept, arguments);
  Results results;
  results.returned.reserve(returned_.size());
  results.saved.reserve(saved_.size());
  for (const Made& made : returned_) results.returned.push_back(make(made, kept, arguments));
  for (const Made& made : saved_) {
    const at::Tensor& saved = results.saved.emplace_back(make(made, kept, arguments));
    for (size_t i = 0; made.kind == Made::Kind::kept && i < returned_.size(); ++i) {
      if (returned_[i].kind == made.kind && returned_[i].index == made.index)
        with_version_of(results.returned[i], saved);
    }
  }
  return results;
}

std::optional<Part::Results> Part::launch(Follower& follower,
                                          std::span<const at::Tensor> arguments) {
  if (device_ != follower.device() || !bind(arguments) || has_aliases() ||
      !conditions_hold(follower.tape_) || meets_bad_index())
    return std::nullopt;
  take_counts();
  const bool is_fragment = Follower::current() == &follower && follower.course_.has_new_calls;
  std::optional<std::vector<c10::Storage>> kept;
  const auto run = [&] {
    const DispatchHook::Suspend unseen;
    if (segment_->is_evicted) segment_ = follower.cache().find(segment_->trace);
    follower.history_.note_write(segment_->unguarded_write);
    kept = follower.cache().run_graph(*segment_, bound_, {.is_fragment = is_fragment});
    return kept.has_value();
  };
  if (!draws_.repeat(run)) return std::nullopt;
  for (const Follower::Update& update : updates_) {
    if (update.gated) follower.history_.note_gate(update.gated);
  }
  return finish(*kept, arguments);
}

std::optional<Part::Results> Part::replay(Follower& follower,
                                          std::span<const at::Tensor> arguments) {
  const std::unique_lock alone(follower.one_call_, std::try_to_lock);
  if (!alone) return std::nullopt;
  follower.begin_call();
  std::optional<Results> results = launch(follower, arguments);
  if (!results) {
    follower.history_.take_back_call();
    return results;
  }
  follower.history_.end_call();
  ++follower.stats_.replayed;
  follower.eager_in_a_row_ = follower.mostly_eager_in_a_row_ = 0;
  return results;
}

std::optional<Part::Results> Part::append(Follower& follower,
                                          std::span<const at::Tensor> arguments) {
  const auto lock = Follower::lock_tapes();
  if ((!checks_.empty() || !draws_.empty()) && follower.recorders_ > 0)
    return std::nullopt;                                   // those need to see them
  if (follower.stock_.has_put_off()) return std::nullopt;  // which has to see each call
  if (runs_alone_ && follower.tape_.empty() && (device_.is_cpu() || follower.enter_stream())) {
    if (std::optional<Results> results = launch(follower, arguments)) {
      follower.course_.taped += static_cast<int64_t>(length());
      follower.course_.waits += std::ssize(checks_);
      ++follower.course_.segments;
      ++follower.course_.breaks;
      follower.stream_has_run_tape_ = true;
      return results;
    }
  }
  const Trace& trace = segment_->trace;
  const auto can_wait = [](const Window& window) { return window.storage->resizable(); };
  const auto has_counts_on_tape = [&](const Follower::Update& update) {
    return device_.is_cpu() && std::ranges::any_of(update.steps, [&](const at::Tensor& step) {
             return follower.tape_.has(storage_of(step));
           });
  };
  if (device_ != follower.device() || !bind(arguments) ||
      !std::ranges::all_of(bound_.externals, can_wait) ||
      std::ranges::any_of(updates_, has_counts_on_tape) ||
      (device_.is_cuda() && !follower.enter_stream()) || !follower.tape_.admits(trace.settings) ||
      !std::ranges::all_of(generators_, [&](auto& each) { return follower.tape_.admits(each); }) ||
      (!checks_.empty() && (has_aliases() || !conditions_hold(follower.tape_))) ||
      !draws_.repeat([] { return true; })) {
    return std::nullopt;
  }
  follower.course_.waits += std::ssize(checks_);
  take_counts();
  if (follower.tape_.empty() && length() > 0) follower.first_part_ = shared_from_this();
  const Tape::Mark before = follower.tape_.mark();
  const std::vector<c10::Storage> kept =
      follower.tape_.add(trace, bound_.externals, bound_.numbers, device_);
  follower.throw_for_bad_index(before);
  for (const auto& [settings, counts, steps, gated] : updates_)
    follower.note_update({before.numbers + settings, before.numbers + counts, steps, gated});
  follower.course_.taped += std::ssize(trace.entries);
  follower.has_parts_ = follower.has_parts_ || !sees_gradients_;
  return finish(kept, arguments);
}

}  // namespace stepgraph
