// The calls of a GPU step that take the host's tensors: its work on the host, and its uploads.
#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "stepgraph/executor/follow/request.h"
#include "stepgraph/executor/outside/anchor.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/torch_compat/unseen_reads.h"

namespace stepgraph {

void Follower::run_on_host(Request& request) {
  if (is_on_tape(request)) flush();
  if (request.facts.allocates && UnseenReads::in_constructor()) return request.run();
  HostDraws::Call call{request.op, {request.arguments().begin(), request.arguments().end()}};
  bool is_covered = false;
  // Host code may catch what it throws.
  const auto note = c10::make_scope_exit([&] {
    if (!is_covered) note_break(request.facts.name + " on the host");
  });
  request.run();
  if (!request.op.schema().returns().empty()) call.result = request.stack.back();
  is_covered = host_work_.note(request.facts, std::move(call));
}

// An upload runs at once, and what it makes is an input of the graph. Returns whether that was all.
bool Follower::take_uploads(Request& request) {
  const std::span<c10::IValue> arguments = request.arguments();
  const at::Tensor& self = arguments[0].toTensor();
  const bool converts = request.facts.name == "aten::_to_copy";
  const bool copies = request.facts.name == "aten::copy_";
  const bool to_gpu = converts && arguments[3].isDevice() && arguments[3].toDevice().is_cuda();
  if (converts ? !(self.is_cpu() && to_gpu) : !self.is_cuda()) return false;
  const bool of_literals = host_work_.has_only_literals(arguments);
  const auto note = [&](const at::Tensor& made, bool is_new) {
    if (of_literals && is_new) return host_work_.add_literal(made);
    if (!UnseenReads::in_constructor()) note_break("an upload");
  };
  if (converts || (copies && arguments[1].toTensor().is_cpu() && !tape_.has(storage_of(self)))) {
    if (is_on_tape(request)) flush();
    enter_stream();
    request.run();
    note(request.stack.back().toTensor(), converts);
    return true;
  }
  bool has_mask = false;
  const auto upload = [&](const c10::IValue& value) -> c10::IValue {
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const at::Tensor& tensor = value.toTensor();
    // Under a mask, torch fills with a number from the host, which a graph can hold.
    const bool stays = !tensor.is_cpu() || (has_mask && tensor.dim() == 0);
    has_mask = has_mask || tensor.scalar_type() == at::kBool;
    if (stays) return value;
    at::Tensor made =
        tensor.to(self.device(), tensor.scalar_type(), copies && arguments[2].toBool());
    note(made, true);
    return made;
  };
  for (c10::IValue& value : arguments.subspan(1)) {
    if (!value.isList()) {
      value = upload(value);
      continue;
    }
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, upload(list.get(i)));
    value = list;
  }
  return false;
}

}  // namespace stepgraph
