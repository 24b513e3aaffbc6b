#pragma once

#include <functional>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "stepgraph/graphs/program/program.h"
#include "stepgraph/kernels/element.h"

namespace stepgraph {

/// Throws CompileError for a type that a Program cannot hold.
DType to_dtype(at::ScalarType type);

inline at::ScalarType to_scalar_type(DType dtype) {
  return static_cast<at::ScalarType>(dtype);
}

/// Nothing for a type that hand-written kernels and the libraries do not take.
std::optional<Element> to_element(at::ScalarType type);

/// The tensor that `view` describes, on `storage`. Autograd knows nothing of it.
at::Tensor tensor_on(c10::Storage storage, const View& view);

/// A storage on memory that it does not own.
c10::Storage borrowed(void* address, int64_t bytes, c10::Device device);
/// A new one, from the device's allocator.
c10::Storage new_storage(int64_t bytes, c10::Device device);
c10::Allocator* allocator_of(c10::Device device);

/// A tensor's type and layout, on the buffer with that number.
View view_of(const at::Tensor& tensor, int buffer);
/// The number in a tensor on the host that has no dimensions.
HostScalar host_scalar(const at::Tensor& tensor);

/// A tensor as a view of a buffer that starts at the multiple of 16 bytes before it.
View aligned_view(const at::Tensor& tensor);

/// New tensors for a program's outputs.
std::vector<at::Tensor> make_outputs(const Program& program, c10::Device device);

/// All of a storage, as bytes.
at::Tensor bytes_on(const c10::Storage& storage);

/// Visits each tensor in a boxed value, lists and undefined tensors included.
void for_each_tensor(const c10::IValue& value, const std::function<void(const at::Tensor&)>& visit);

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values);

/// Each tensor once, in the order of their first places.
std::vector<at::Tensor> distinct(std::vector<at::Tensor> tensors);

/// Whether two tensors of one shape order their elements alike in memory.
bool same_layout(const at::Tensor& a, const at::Tensor& b);

/// The CPU, or a GPU with its index. Throws InputError for a missing GPU or a foreign allocator.
c10::Device usable_device(c10::Device device);

/// What a GPU has free, without the blocks that torch's allocator keeps.
int64_t spare_bytes(c10::Device gpu);

/// A generator, with a state that it has had.
struct GeneratorState {
  at::Generator generator;
  at::Tensor state;

  static GeneratorState of(at::Generator generator);
  bool is_current() const;
  void restore() const;
};

MathMode current_math_mode();

/// Sets torch's switches while it lives. They belong to the process, so it touches only those
/// that differ.
class MathModeGuard {
 public:
  explicit MathModeGuard(const MathMode& mode);
  ~MathModeGuard();
  MathModeGuard(const MathModeGuard&) = delete;
  MathModeGuard& operator=(const MathModeGuard&) = delete;

 private:
  MathMode before_;
};

}  // namespace stepgraph
