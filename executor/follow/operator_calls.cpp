// What becomes of one call of an operator in a followed step: it waits on the tape, is answered
// from the record, or runs now.
#include <algorithm>

#include <ATen/ATen.h>

#include "stepgraph/executor/follow/bad_indices.h"
#include "stepgraph/executor/follow/request.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/record/call.h"
#include "stepgraph/graphs/record/stand_ins.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/stopwatch.h"
#include "stepgraph/torch_compat/autograd.h"
#include "stepgraph/torch_compat/unseen_reads.h"

namespace stepgraph {
namespace {

constexpr size_t most_on_tape = 50000;
constexpr size_t most_calls_ahead = 8;  // more would cost more than a split does
constexpr size_t most_answers = 4096;
constexpr int64_t most_copied_bytes = int64_t{1} << 20;

const c10::StorageImpl* storage_in(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                  : nullptr;
}

// Memory that is not torch's own, such as a NumPy array's, is read and written behind its back.
bool is_shared_with_host(const at::Tensor& tensor) {
  return !tensor.storage().resizable();
}

struct Fakes {
  bool any = false;
  bool all = true;
};

Fakes fakes_among(std::span<const c10::IValue> arguments) {
  Fakes found;
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      const c10::StorageImpl* storage = storage_in(tensor);
      const bool is_fake = storage != nullptr && storage->device_type() == at::kMeta;
      found = {found.any || is_fake, found.all && is_fake};
    });
  }
  return found;
}

// Libtorch's printing reads such a copy through a const pointer.
bool is_copy_for_printing(const KnownCall& known) {
  return known.facts->name == "aten::_to_copy" && known.results[0].view.dtype == DType::f64;
}

// Dropout draws otherwise for a tensor that is not aligned, and a graph aligns its inputs.
bool draws_unaligned(const KnownCall& known, const Description& description) {
  return known.draws > 0 && std::ranges::any_of(description.tensors, [](const at::Tensor* tensor) {
           return tensor->storage_offset() * tensor->itemsize() % 16 != 0;
         });
}

}  // namespace

bool Follower::is_on_tape(const Request& request) const {
  bool found = false;
  for (const c10::IValue& value : request.arguments()) {
    if (tape_.empty()) break;
    for_each_tensor(
        value, [&](const at::Tensor& tensor) { found = found || tape_.has(storage_in(tensor)); });
  }
  return found;
}

void Follower::on_call(Request& request) {
  using Kind = OperatorFacts::Kind;
  const OperatorFacts& facts = request.facts;
  if (facts.is_collective || facts.kind == Kind::stock) ++course_.waits;
  if (HostHooks::AtOnce::active()) return request.run();
  if (request.keys.has_any(c10::python_ks) && !facts.name.starts_with("profiler::")) {
    const Fakes fakes = fakes_among(request.arguments());
    // It only works out shapes, as DTensor does for each call that is new to it.
    if (fakes.all && DispatchHook::is_under_fake_mode_alone() && !facts.is_random) {
      note_break(facts.name + " on new shapes");
      return request.run();
    }
    if (DispatchHook::is_under_mode()) return run_eagerly(request, "under a dispatch mode");
    // Its class looks into the storages of the real tensors beside it.
    if (fakes.any) return run_eagerly(request, "on a fake tensor");
    return DispatchHook::call_subclass(request.op, request.stack);
  }
  if (stock_.has_put_off()) stock_.before(request);
  switch (facts.kind) {
    case Kind::literal:
      if (const at::Tensor& made = request.stack.back().toTensor(); is_plain_tensor(made))
        host_work_.add_literal(made);
      [[fallthrough]];
    case Kind::view:
      return request.run();
    case Kind::resize:
      if (take_stream_of_use(request) || take_storage_call(request)) return;
      if (is_on_tape(request)) split(facts.name, "Make the tensor in its final size.");
      return request.run();
    case Kind::host: {
      const StockCalls::Functional inside(stock_, has_trait(facts.name, Trait::calls_collectives));
      const DispatchHook::Resume seen;
      return request.run();
    }
    case Kind::stock:
      return stock_.take(request);
    case Kind::foreign:
      // On the CPU nothing tells whether its shapes depend on values.
      if (device().is_cuda()) break;
      [[fallthrough]];
    case Kind::unknown:
      return run_eagerly(request, "from outside ATen");
    case Kind::upload:
      if (device().is_cuda() && take_uploads(request)) return;
      break;
    case Kind::computes:
      if (facts.allocates && UnseenReads::in_constructor()) return request.run();
  }

  const Description* description =
      &calls_.describe(facts, request.op, request.arguments(), device());
  if (description->elsewhere && device().is_cpu() && !is_placed_) {
    move_to(*description->elsewhere);
    return on_call(request);
  }
  if (description->elsewhere || (facts.is_collective && description->on_host))
    return run_eagerly(request, "on another device");
  if (!description->on_device) return run_on_host(request);
  if (device().is_cuda() && !enter_stream())
    return run_eagerly(request, "inside the step's own capture");
  if (const char* oddity = description->oddity) {
    if (request.has_resolved || !request.keys.has(c10::DispatchKey::Dense))
      return run_eagerly(request, oddity);
    Call call(request.op, request.keys, request.stack);
    request.has_resolved = true;
    if (!resolve_lazy_tensors(call)) on_call(request);
    return;
  }
  if (description->on_host) return run_read(request, nullptr, *description);

  const KnownCall* known = calls_.find();
  if (known == nullptr && has_parts_ && running_node() && facts.is_pointwise && !facts.is_random) {
    known = learn_on_scratch(request);
    description = &calls_.describe(facts, request.op, request.arguments(), device());
  }
  if (known == nullptr) return run_new(request, nullptr);
  switch (known->kind) {
    case KnownCall::Kind::view:
      return request.run();
    case KnownCall::Kind::read:
      return run_read(request, known, *description);
    case KnownCall::Kind::eager:
      return run_eagerly(request, known->why);
    case KnownCall::Kind::waits:
      if (known->learnt_in == call_number_ && (call_number_ == 1 || tape_.empty()))
        return run_new(request, known);
      // This call's tape will run inside DistributedDataParallel's reducer, which an error breaks.
      if (call_number_ == 2 && facts.checks_values && stock_.has_cpu_ranks())
        return run_new(request, known);
      if (draws_unaligned(*known, *description))
        return run_eagerly(request, "on a tensor that is not aligned");
      defer(request, *known, *description);
  }
}

void Follower::defer(Request& request, const KnownCall& known, const Description& given) {
  const auto lock = lock_tapes();
  if (!known.facts->is_pointwise ? !tape_.admits(given.settings) : !tape_.admits_default_type())
    split("a change of torch's settings", "Set them before the step.");
  if (known.draws > 0 && !tape_.admits(*known.generator))
    split("a new seed", "Seed before the step.");
  if (given.reads_host_number && !host_work_.has_only_literals(request.arguments()))
    note_break("a number in a tensor on the host");

  // The tape keeps a small shared tensor as it is now. With any other, the graph ends here.
  bool ends_graph = tape_.mark().entries >= most_on_tape;
  c10::SmallVector<const at::Tensor*, 8> tensors(given.tensors);
  std::deque<at::Tensor> copies;
  for (size_t i = 0; i < known.operands.size(); ++i) {
    const KnownCall::Operand& operand = known.operands[i];
    if (!is_shared_with_host(*tensors[i]) || operand.bytes == 0) continue;
    note_break("a tensor that shares its memory with the host");
    if (operand.written || operand.bytes > most_copied_bytes || known.returns_operands()) {
      ends_graph = true;
      continue;
    }
    View view = view_of(*tensors[i], 0);
    const Window window{tensors[i]->storage().unsafeGetStorageImpl(),
                        view.offset * operand.item_bytes};
    view.offset = 0;
    const at::Tensor bytes =
        bytes_on(borrowed(window.address(), operand.bytes, tensors[i]->device()));
    tensors[i] = &copies.emplace_back(tensor_on(bytes.clone().storage(), view));
  }

  const Tape::Mark before = tape_.mark();
  const auto fresh = tape_.add(known, tensors, given.numbers, device());
  ++course_.taped;
  if (known.facts->checks_values) throw_for_bad_index(before);
  agreement_.note(known);
  c10::SmallVector<at::Tensor, 4> results;
  for (const auto& [kind, index, view] : known.results) {
    using Kind = KnownCall::Result::Kind;
    if (kind == Kind::fresh) {
      results.push_back(tensor_on(fresh[index], view));
      ends_graph = ends_graph ||
                   (view.dtype == DType::i64 && device().is_cpu() && UnseenReads::in_composite());
    } else if (kind == Kind::alias) {
      View moved = view;
      moved.offset += given.tensors[index]->storage_offset();
      results.push_back(tensor_on(given.tensors[index]->storage(), moved));
    } else {
      results.push_back(kind == Kind::operand ? *given.tensors[index]
                        : kind == Kind::unset
                            ? tensor_on(new_storage(view.extent(), at::kCPU), view)
                            : at::Tensor());
    }
  }
  torch::jit::drop(request.stack, request.arguments().size());
  auto next = std::make_move_iterator(results.begin());
  for (const c10::IValue& value : known.returns) {
    if (value.isTensorList()) {
      const auto count = std::ssize(value.toListRef());
      request.stack.emplace_back(std::vector<at::Tensor>(next, next + count));
      next += count;
    } else {
      request.stack.push_back(value.isTensor() ? c10::IValue(*next++) : value);
    }
  }
  if (device().is_cpu() && !hears_of_generators_ &&
      (known.generator || is_copy_for_printing(known)))
    return flush();
  if (ends_graph)
    split(known.facts->name + " on memory that the host shares", "Clone that tensor first.");
}

void Follower::throw_for_bad_index(const Tape::Mark& since) {
  if (device().is_cpu() && has_bad_index(tape_, since)) flush(Flush::to_throw);
}

void Follower::refuse_if_strict(const Request& request, const Reason& reason) {
  if (!options_.strict) return;
  const std::vector<at::Tensor> tensors =
      tensors_in(torch::jit::last(request.stack, request.arguments().size()));
  const auto is_constant = [&](const at::Tensor& tensor) {
    const bool* found = storage_in(tensor) != nullptr ? constants_.find(tensor.storage()) : nullptr;
    return (found != nullptr && *found) ||
           (storage_in(tensor) != nullptr && tape_.constant_of(tensor));
  };
  if (reason.kind != Reason::Kind::splits || !std::ranges::all_of(tensors, is_constant))
    std::rethrow_exception(refusal_ = std::make_exception_ptr(CompileError(reason.str())));
}

// A read of a value that depends on no input and no state gives what it gave before.
void Follower::run_read(Request& request, const KnownCall* known, const Description& description) {
  ++course_.waits;
  std::optional<uint64_t> key;
  if (known != nullptr && known->results.empty() && description.tensors.size() == 1 &&
      known->returns.size() == 1) {
    if (const std::optional<Tape::Constant> constant = tape_.constant_of(*description.tensors[0])) {
      key = mixed(constant->hash, reinterpret_cast<uint64_t>(known));
      if (const auto found = answers_.find(*key); found != answers_.end()) {
        earliest_answer_ = std::min(earliest_answer_, constant->since);
        torch::jit::drop(request.stack, request.arguments().size());
        request.stack.push_back(found->second);
        return;
      }
    }
  }
  const bool is_item = request.facts.name == "aten::_local_scalar_dense";
  const std::string what = is_item ? "reading a number" : "the read in " + request.facts.name;
  if (options_.strict)
    refuse_if_strict(request,
                     {Reason::Kind::splits, current_line(), what, std::string(advice_on_reads)});
  if (is_item && known != nullptr && !key) {
    if (const std::optional<bool> answer = read_ahead(request.stack.back().toTensor(), what)) {
      request.stack.back() = *answer;
      return;
    }
  }
  const bool draws_in_turn = request.facts.is_random && device().is_cpu();
  if (key) {
    flush();
  } else if (is_on_tape(request) || draws_in_turn) {
    split(what, advice_on_reads);
  }
  note_break(what);
  request.run();
  if (!key) return;
  if (answers_.size() >= most_answers) answers_.clear();
  answers_[*key] = request.stack.back();
}

std::optional<bool> Follower::read_ahead(const at::Tensor& flag, const std::string& what) {
  if (flag.scalar_type() != at::kBool) return std::nullopt;
  const auto lock = lock_tapes();
  std::optional<Tape::Slice> slice = tape_.slice_for(storage_in(flag), most_calls_ahead);
  if (!slice) return std::nullopt;
  Condition condition{std::move(*slice), flag.storage_offset()};
  const std::optional<bool> answer =
      condition.evaluate(condition.slice.stretch.arguments.externals, device());
  if (!answer || recorders_ == 0) return answer;
  if (condition.slice.first < recorded_since_) note_break(what);
  condition.answer = *answer;
  condition.slice.stretch.held.clear();
  conditions_.push_back(std::move(condition));
  return answer;
}

void Follower::run_eagerly(Request& request, std::string_view why) {
  Reason reason{Reason::Kind::stays_eager, current_line(),
                request.facts.name + " " + std::string(why),
                "The work before and after it still runs as graphs.", 1};
  ++course_.waits;
  if (device().is_cuda()) enter_stream();
  flush();
  refuse_if_strict(request, reason);
  note_break(reason.what);
  if (request.op.schema().is_mutable()) history_.note_write(request.facts.name);
  const Stopwatch watch;
  const AsIsParts parts(request.facts.name == own_calls::as_is_op ? &cache_->options().parts
                                                                  : nullptr);
  request.run();
  reason.seconds = watch.seconds();
  ++course_.direct;
  stay_eager(reason);
}

// With parts, autograd sums and copies gradients a little otherwise. Zeros show what those calls
// return, so the step need not fall back to eager for them.
const KnownCall* Follower::learn_on_scratch(const Request& request) {
  Stack scratch(request.arguments().begin(), request.arguments().end());
  for (c10::IValue& value : scratch) {
    if (value.isList() ||
        (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_floating_point()))
      return nullptr;
  }
  for (c10::IValue& value : scratch) {
    if (!value.isTensor() || storage_in(value.toTensor()) == nullptr ||
        value.toTensor().device() != device() ||
        value.toTensor().unsafeGetTensorImpl()->is_wrapped_number())
      continue;
    View view = view_of(value.toTensor(), 0);
    view.offset = 0;
    value = tensor_on(bytes_on(new_storage(view.extent(), device())).zero_().storage(), view);
  }
  calls_.describe(request.facts, request.op, scratch, device());
  Call call(request.op, request.keys, scratch);
  return &calls_.learn(request.facts, call, device(), 0);
}

// The first such call runs for real, and shows what the next will return.
void Follower::run_new(Request& request, const KnownCall* known) {
  const OperatorFacts& facts = request.facts;
  const bool is_read = Call(request.op, request.keys, request.stack).reads_back();
  if (is_read) ++course_.waits;
  if (is_read && options_.strict) {
    refuse_if_strict(request, {Reason::Kind::splits, current_line(), "the read in " + facts.name,
                               std::string(advice_on_reads)});
  }
  const bool is_foreign = facts.kind == OperatorFacts::Kind::foreign;
  const bool may_meet_ranks = facts.is_collective || (is_foreign && !Communicator::all().empty());
  if (is_on_tape(request) || may_meet_ranks || (facts.is_random && device().is_cpu()))
    flush(is_read ? Flush::plainly : Flush::before_new_call);
  note_break(facts.name + " on new shapes");
  Call call(request.op, request.keys, request.stack);
  const AsIsParts parts(&cache_->options().parts);
  if (known == nullptr) {
    known = &calls_.learn(facts, call, device(), call_number_);
  } else {
    call.run();
  }
  agreement_.note(*known);
  if (std::ranges::any_of(known->operands, &KnownCall::Operand::written) &&
      !is_guarded(known->node))
    history_.note_write(facts.name);
  if (is_foreign && known->kind == KnownCall::Kind::waits) {
    const DispatchHook::Suspend unseen;
    DryRun::Uses hidden_collectives;
    const DryRun reaches_no_rank(hidden_collectives);
    if (!can_capture(*known, device())) known->kind = KnownCall::Kind::read;
    if (!hidden_collectives.empty()) {
      known->kind = KnownCall::Kind::eager;
      known->why = "with a collective inside";
    }
  }
  if (options_.strict) track_constants(call);
  if (known->kind == KnownCall::Kind::read || known->kind == KnownCall::Kind::view) return;
  if (expects_nothing_new())
    stay_eager(never_recurs(facts.name + " on other shapes or numbers in each call"));
  course_.was_eager = course_.has_new_calls = true;
  ++course_.direct;
}

// Only so that a strict step's first calls let those reads pass that will be answered.
void Follower::track_constants(const Call& call) {
  const std::vector<at::Tensor> taken = tensors_in(call.arguments());
  const bool is_constant =
      !call.is_random() &&
      (calls_.facts_of(call.op()).ignores_values ||
       std::ranges::all_of(taken, [&](const at::Tensor& tensor) {
         if (storage_in(tensor) == nullptr || tensor.unsafeGetTensorImpl()->is_wrapped_number())
           return true;
         const bool* found = constants_.find(tensor.storage());
         return found != nullptr && *found;
       }));
  for (const at::Tensor& result : tensors_in(call.results())) {
    if (storage_in(result) != nullptr) constants_.set(result.storage(), is_constant);
  }
}

}  // namespace stepgraph
