// What becomes of a call of torch.distributed in a followed step.
#include <algorithm>

#include <ATen/ATen.h>

#include "stepgraph/collectives/stock_groups.h"
#include "stepgraph/executor/follow/request.h"
#include "stepgraph/executor/follow/stock_collectives.h"
#include "stepgraph/graphs/record/call.h"
#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph {

bool Follower::can_put_off(const StockCollective& collective) {
  if (collective.read.empty() && collective.written.empty()) return false;
  if (collective.device().is_cuda() && device().is_cpu() && !is_placed_)
    move_to(collective.device());
  const auto can_wait = [&](const at::Tensor& tensor) {
    return tensor.device() == device() && is_plain_tensor(tensor);
  };
  if (!std::ranges::all_of(collective.written, can_wait) ||
      !std::ranges::all_of(collective.read, can_wait))
    return false;
  if (device().is_cpu()) return true;
  if (!enter_stream()) return false;
  const DispatchHook::Suspend unseen;
  const std::shared_ptr<Communicator> watcher = StockGroups::watch(collective.group, device());
  if (watcher && watcher->has_peers()) stock_gate_ = watcher;
  return watcher != nullptr;
}

// On the tape it is waited for where it is issued. Beside messages that could deadlock, and the
// first call shows whether there are any.
void Follower::take_stock_collective(Request& request) {
  has_stock_ranks_ = has_stock_ranks_ || device().is_cpu();
  has_messages_ = has_messages_ || StockCollective::is_message(request.op);
  if (rehearsal_ && !request.arguments().empty()) {
    for_each_tensor(request.arguments()[0], [&](const at::Tensor& written) {
      if (written.defined() && written.has_storage()) back_up(written);
    });
  }
  if (call_number_ == 1) {
    if (device().is_cuda()) enter_stream();
    flush();
    note_break(request.facts.name + " on new shapes");
    course_.was_eager = true;
    return request.run();
  }
  const std::optional<StockCollective> collective =
      StockCollective::of(request.op, torch::jit::last(request.stack, request.arguments().size()));
  if (has_messages_ || !collective || !can_put_off(*collective))
    return run_eagerly(request, "of torch.distributed");
  const DispatchHook::Resume seen;
  call_as_operator(*collective);
  collective->answer(request.op, request.stack);
}

}  // namespace stepgraph
