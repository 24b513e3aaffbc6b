#include "stepgraph/graphs/tensors/host_copies.h"

#include <ATen/ATen.h>

#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph {
namespace {

constexpr size_t large_bytes = size_t{1} << 20;
constexpr int64_t piece_bytes = int64_t{16} << 20;

bool is_large_block(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.has_storage() &&
         tensor.nbytes() >= large_bytes && tensor.is_non_overlapping_and_dense() &&
         !tensor.is_conj() && !tensor.is_neg();
}

at::Tensor bytes_of_block(const at::Tensor& tensor) {
  return bytes_on(tensor.storage())
      .narrow(0, tensor.storage_offset() * tensor.element_size(),
              tensor.numel() * tensor.element_size());
}

}  // namespace

void copy_into(const at::Tensor& to, const at::Tensor& from) {
  if (to.is_cuda() == from.is_cuda() || !is_large_block(to) || !is_large_block(from) ||
      to.dtype() != from.dtype() || to.sizes() != from.sizes() || to.strides() != from.strides()) {
    to.copy_(from);
    return;
  }
  const at::Tensor pinned = at::empty({piece_bytes}, at::dtype(at::kByte).pinned_memory(true));
  const std::vector<at::Tensor> sources = bytes_of_block(from).split(piece_bytes);
  for (size_t i = 0; const at::Tensor& target : bytes_of_block(to).split(piece_bytes))
    target.copy_(pinned.narrow(0, 0, target.numel()).copy_(sources[i++]));
}

at::Tensor copy_on(c10::Device device, const at::Tensor& tensor) {
  at::Tensor copy = at::empty_like(tensor, device);
  copy_into(copy, tensor);
  return copy;
}

at::Tensor snapshot_on(c10::Device device, const at::Tensor& tensor) {
  const bool is_zero =
      tensor.is_cuda() && is_large_block(tensor) && !bytes_of_block(tensor).any().item<bool>();
  return is_zero ? at::zeros({}, tensor.options()).expand(tensor.sizes()) : copy_on(device, tensor);
}

}  // namespace stepgraph
