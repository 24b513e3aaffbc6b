// FSDP2 and ShardedParameters keep the tensors of a layer's gathered weights, and free and allocate
// their storages. Each such lifetime is a buffer of its own on the tape.
#include <ATen/ATen.h>

#include "stepgraph/executor/follow/request.h"
#include "stepgraph/executor/outside/anchor.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph {

bool Follower::allocate_storage(const at::Tensor& tensor) {
  if (!is_plain_tensor(tensor) || tensor.device() != device()) return false;
  const c10::Storage& storage = tensor.storage();
  if (storage.nbytes() == tensor.nbytes()) return true;
  if (storage.nbytes() != 0 || !storage.resizable() || tape_.has(storage_of(tensor))) return false;
  const at::Tensor made = at::empty({tensor.numel()}, tensor.options());
  const auto lock = lock_tapes();
  if (!tape_.makes(storage_of(made))) return false;
  if (rehearsal_) rehearsal_->note_made(storage);
  tape_.move(*made.storage().unsafeGetStorageImpl(), storage);
  return true;
}

bool Follower::free_storage(const at::Tensor& tensor) {
  const auto lock = lock_tapes();
  if (!is_plain_tensor(tensor)) return false;
  back_up(tensor);
  if (!tape_.makes(storage_of(tensor))) return false;
  tape_.move(*tensor.storage().unsafeGetStorageImpl(), new_storage(0, tensor.device()));
  return true;
}

bool Follower::take_storage_call(Request& request) {
  const bool frees = request.facts.name == own_calls::free_storage_op;
  if (!frees && request.facts.name != own_calls::allocate_storage_op) return false;
  const at::Tensor tensor = request.stack.back().toTensor();
  const DispatchHook::Resume seen;
  if (!(frees ? free_storage(tensor) : allocate_storage(tensor))) return false;
  request.stack.pop_back();
  return true;
}

}  // namespace stepgraph
