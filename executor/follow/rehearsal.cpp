#include "stepgraph/executor/follow/rehearsal.h"

#include <algorithm>

#include <ATen/ATen.h>
#include <c10/cuda/CUDAStream.h>

#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/graphs/tensors/host_copies.h"
#include "stepgraph/torch_compat/autograd.h"

namespace stepgraph {

void Rehearsal::back_up(const c10::Storage& storage) {
  if (known_.find(storage) != nullptr || storage.data() == nullptr) return;
  known_.add(storage, true);
  const DispatchHook::Suspend unseen;
  // Through another storage, since the tape may be watching this one.
  const at::Tensor bytes = bytes_on(borrowed(
      const_cast<void*>(storage.data()), static_cast<int64_t>(storage.nbytes()), storage.device()));
  copies_.emplace_back(storage.getWeakStorageImpl(), snapshot_on(at::kCPU, bytes));
}

void Rehearsal::before(const Call& call) {
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    for_each_tensor(call.arguments()[i], [&](const at::Tensor& tensor) {
      if (!tensor.defined() || !tensor.has_storage()) return;
      if (tensor.requires_grad() && tensor.is_leaf() && known_.find(tensor.storage()) == nullptr)
        gradients_.try_emplace(tensor.unsafeGetTensorImpl(), tensor, gradient_of(tensor));
      if (call.writes(i)) back_up(tensor.storage());
    });
  }
}

void Rehearsal::after(const Call& call) {
  const std::vector<at::Tensor> taken = tensors_in(call.arguments());
  for (const at::Tensor& result : tensors_in(call.results())) {
    const auto shares = [&](const at::Tensor& each) {
      return each.defined() && each.has_storage() && each.is_alias_of(result);
    };
    if (result.defined() && result.has_storage() && std::ranges::none_of(taken, shares))
      note_made(result.storage());
  }
}

void Rehearsal::put_back() const {
  const DispatchHook::Suspend unseen;
  for (const auto& [weak, copy] : copies_) {
    const c10::Storage storage(weak.lock());
    if (!storage) continue;
    if (storage.nbytes() == 0 && storage.resizable()) {  // it has been freed
      const c10::DeviceGuard on_device(storage.device());
      storage.set_data_ptr_noswap(storage.allocator()->allocate(copy.nbytes()));
      storage.set_nbytes(copy.nbytes());
    }
    if (storage.nbytes() == copy.nbytes()) copy_into(bytes_on(storage), copy);
    // Zeros are put back without the host, and their copy may belong to another stream.
    if (copy.is_cuda()) c10::cuda::getCurrentCUDAStream(copy.device().index()).synchronize();
  }
  for (const auto& [key, pair] : gradients_) pair.first.mutable_grad() = pair.second;
}

}  // namespace stepgraph
