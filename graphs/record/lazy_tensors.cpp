#include "stepgraph/graphs/record/lazy_tensors.h"

#include <ATen/ATen.h>

namespace stepgraph {
namespace {

at::Tensor without_flags(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.is_conj() ? tensor._conj() : tensor;
  return tensor.is_neg() ? plain._neg_view() : plain;
}

// Each flag is its own inverse, so this leads from memory to values, and back.
at::Tensor apply_flags(const at::Tensor& flagged, const at::Tensor& to) {
  const at::Tensor result = flagged.is_conj() ? to.conj_physical() : to;
  return flagged.is_neg() ? result.neg() : result;
}

}  // namespace

bool is_lazy(const at::Tensor& tensor) {
  return tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor();
}

at::Tensor resolved(const at::Tensor& tensor) {
  if (tensor._is_zerotensor()) return at::zeros(tensor.sizes(), tensor.options());
  return apply_flags(tensor, without_flags(tensor));
}

bool resolve_lazy_tensors(Call& call) {
  const std::vector<c10::IValue>& given = call.arguments();
  const auto is_lazy_at = [&](size_t i) {
    return given[i].isTensor() && is_lazy(given[i].toTensor());
  };
  for (size_t i = 0; i < given.size(); ++i) {
    // A view keeps its flags.
    if (!is_lazy_at(i) || call.schema().arguments()[i].alias_info() != nullptr) continue;
    if (call.only_allocates() || call.is_bookkeeping()) continue;
    call.replace_argument(i, Call::observed([&] { return resolved(given[i].toTensor()); }));
  }
  // Torch writes to a flagged tensor by computing on a plain one, and copying that back.
  if (call.schema().name() != "aten::copy_" || !is_lazy_at(0)) return false;
  at::Tensor target = given[0].toTensor();
  if (target._is_zerotensor()) return false;  // which torch refuses
  call.replace_with([&] {
    without_flags(target).copy_(apply_flags(target, given[1].toTensor().to(target.dtype())));
    return target;
  });
  return true;
}

}  // namespace stepgraph
