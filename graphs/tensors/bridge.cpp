#include "stepgraph/graphs/tensors/bridge.h"

#include <cstring>
#include <mutex>
#include <unordered_set>

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <fmt/format.h>

#include "stepgraph/support/cuda.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

static_assert(static_cast<int>(DType::f32) == static_cast<int>(at::kFloat));
static_assert(static_cast<int>(DType::boolean) == static_cast<int>(at::kBool));
static_assert(static_cast<int>(DType::bf16) == static_cast<int>(at::kBFloat16));
static_assert(static_cast<int>(DType::f8e4m3) == static_cast<int>(at::kFloat8_e4m3fn));
static_assert(static_cast<int>(DType::u64) == static_cast<int>(at::kUInt64));

void set_math_mode(const MathMode& mode) {
  const MathMode now = current_math_mode();
  at::Context& context = at::globalContext();
  if (mode.tf32_matmul != now.tf32_matmul) {
    context.setAllowTF32CuBLAS(mode.tf32_matmul);
    // That has made "high" of "medium", and torch refuses to report a mix of the two.
    if (mode.tf32_matmul &&
        context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL) ==
            at::Float32Precision::BF16)
      context.setFloat32MatmulPrecision("medium");
  }
  if (mode.tf32_convolution != now.tf32_convolution) {
    context.setAllowTF32CuDNN(mode.tf32_convolution);
  }
  if (mode.deterministic != now.deterministic) {
    context.setDeterministicAlgorithms(mode.deterministic,
                                       context.deterministicAlgorithmsWarnOnly());
  }
  if (mode.cudnn_benchmark != now.cudnn_benchmark) context.setBenchmarkCuDNN(mode.cudnn_benchmark);
}

// A graph's memory is placed through private pools and by answering the allocator's requests.
void require_native_allocator() {
  const std::string name = c10::cuda::CUDACachingAllocator::name();
  if (name == "native") return;
  throw InputError(fmt::format(
      "stepgraph needs torch's native GPU allocator, and this process uses the {} one. {}", name,
      name == "cudaMallocAsync"
          ? "Take backend:cudaMallocAsync out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF."
          : "Leave out the call of torch.cuda.memory.change_current_allocator."));
}

}  // namespace

DType to_dtype(at::ScalarType type) {
  if (const std::optional<DType> dtype = dtype_numbered(static_cast<int>(type))) return *dtype;
  throw CompileError(
      fmt::format("stepgraph cannot compile tensors of type {}. Convert them outside "
                  "the step.",
                  c10::toString(type)));
}

at::Tensor tensor_on(c10::Storage storage, const View& view) {
  const auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key),
      c10::scalarTypeToTypeMeta(to_scalar_type(view.dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(view.sizes),
                                                      c10::IntArrayRef(view.strides), view.offset);
  return tensor;
}

c10::Storage borrowed(void* address, int64_t bytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes),
          c10::DataPtr(address, device)};
}

c10::Allocator* allocator_of(c10::Device device) {
  return device.is_cuda() ? c10::cuda::CUDACachingAllocator::get() : c10::GetCPUAllocator();
}

c10::Storage new_storage(int64_t bytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), bytes, allocator_of(device),
          /*resizable=*/true};
}

View view_of(const at::Tensor& tensor, int buffer) {
  return {buffer, to_dtype(tensor.scalar_type()), tensor.sizes().vec(), tensor.strides().vec(),
          tensor.storage_offset()};
}

HostScalar host_scalar(const at::Tensor& tensor) {
  // A dispatch mode would get a plain number in the tensor's place.
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  HostScalar scalar{.dtype = to_dtype(tensor.scalar_type()),
                    .wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number()};
  if (tensor.is_floating_point()) {
    scalar.value = tensor.item<double>();
  } else {
    scalar.value = tensor.item<int64_t>();
  }
  return scalar;
}

std::optional<Element> to_element(at::ScalarType type) {
  if (type == at::kFloat) return Element::f32;
  if (type == at::kDouble) return Element::f64;
  if (type == at::kBFloat16) return Element::bf16;
  return type == at::kHalf ? std::optional(Element::f16) : std::nullopt;
}

View aligned_view(const at::Tensor& tensor) {
  const auto misalignment = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16;
  return {0, to_dtype(tensor.scalar_type()), tensor.sizes().vec(), tensor.strides().vec(),
          static_cast<int64_t>(misalignment / tensor.itemsize())};
}

std::vector<at::Tensor> make_outputs(const Program& program, c10::Device device) {
  return mapped(program.outputs, [&](const View& view) {
    const at::ScalarType type = to_scalar_type(view.dtype);
    return at::Tensor(device.is_cuda()
                          ? at::detail::empty_cuda(view.sizes, type, device, std::nullopt)
                          : at::detail::empty_cpu(view.sizes, type));
  });
}

at::Tensor bytes_on(const c10::Storage& storage) {
  const auto size = static_cast<int64_t>(storage.nbytes());
  return tensor_on(storage, {.dtype = DType::u8, .sizes = {size}, .strides = {1}});
}

void for_each_tensor(const c10::IValue& value,
                     const std::function<void(const at::Tensor&)>& visit) {
  if (value.isTensor()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

std::vector<at::Tensor> distinct(std::vector<at::Tensor> tensors) {
  std::unordered_set<const c10::TensorImpl*> seen;
  std::erase_if(tensors, [&](const at::Tensor& tensor) {
    return !seen.insert(tensor.unsafeGetTensorImpl()).second;
  });
  return tensors;
}

bool same_layout(const at::Tensor& a, const at::Tensor& b) {
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

c10::Device usable_device(c10::Device device) {
  if (device.is_cpu()) return at::kCPU;
  if (device.is_cuda()) require_native_allocator();
  if (!device.is_cuda() || gpu_count() <= std::max<int>(device.index(), 0)) {
    throw InputError(
        fmt::format("There is no device {}: this machine has {} usable GPUs. Use the CPU.",
                    device.str(), gpu_count()));
  }
  at::globalContext().lazyInitDevice(at::kCUDA);
  return {at::kCUDA, device.has_index() ? device.index() : c10::cuda::current_device()};
}

int64_t spare_bytes(c10::Device gpu) {
  const c10::DeviceGuard on_device(gpu);
  size_t spare = 0;
  size_t total = 0;
  check_cuda(cudaMemGetInfo(&spare, &total), "asking for the free memory");
  return static_cast<int64_t>(spare);
}

GeneratorState GeneratorState::of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return {generator, generator.get_state()};
}

bool GeneratorState::is_current() const {
  return std::memcmp(of(generator).state.data_ptr(), state.data_ptr(), state.nbytes()) == 0;
}

void GeneratorState::restore() const {
  at::Generator handle = generator;
  const std::scoped_lock lock(handle.mutex());
  handle.set_state(state);
}

MathMode current_math_mode() {
  const at::Context& context = at::globalContext();
  const auto tf32 = [&](at::Float32Op op) {
    return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  return {.tf32_matmul = tf32(at::Float32Op::MATMUL),
          .tf32_convolution = tf32(at::Float32Op::CONV),
          .deterministic = context.deterministicAlgorithms(),
          .cudnn_benchmark = context.benchmarkCuDNN()};
}

MathModeGuard::MathModeGuard(const MathMode& mode) : before_(current_math_mode()) {
  set_math_mode(mode);
}

MathModeGuard::~MathModeGuard() {
  set_math_mode(before_);
}

}  // namespace stepgraph
