#include "stepgraph/graphs/record/storage_calls.h"

#include <string>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph {
namespace {

template <bool allocates>
void resize_kernel(const at::Tensor& tensor) {
  const c10::DeviceGuard guard(tensor.device());
  const size_t bytes = allocates ? tensor.nbytes() : 0;
  const c10::Storage made = new_storage(static_cast<int64_t>(bytes), tensor.device());
  tensor.storage().set_data_ptr_noswap(made.set_data_ptr({}));
  tensor.storage().set_nbytes(bytes);
}

auto find_resize(std::string_view name) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(std::string(name).c_str(), "")
      .typed<void(const at::Tensor&)>();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  constexpr auto key = c10::DispatchKey::CompositeExplicitAutograd;
  library.def("free_storage(Tensor self) -> ()", torch::dispatch(key, &resize_kernel<false>));
  library.def("allocate_storage(Tensor self) -> ()", torch::dispatch(key, &resize_kernel<true>));
}

void free_storage(const at::Tensor& tensor) {
  static const auto op = find_resize(own_calls::free_storage_op);
  op.call(tensor);
}

void allocate_storage(const at::Tensor& tensor) {
  static const auto op = find_resize(own_calls::allocate_storage_op);
  op.call(tensor);
}

}  // namespace stepgraph
