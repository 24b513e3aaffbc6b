#include "stepgraph/kernels/tensor_map.h"

#include <bit>

#include <cuda.h>
#include <fmt/format.h>

#include "stepgraph/support/cuda.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

template <typename Function>
Function* from_driver(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
             "looking for the driver's tensor maps");
  return reinterpret_cast<Function*>(function);
}

template <typename To>
std::vector<To> as(const auto& numbers, int factor = 1) {
  return mapped(numbers, [&](int64_t number) { return static_cast<To>(number * factor); });
}

// `particulars` are the arguments in which the two encoders differ.
TensorMap encode_with(auto* encoder, void* address, const auto& tensor, auto... particulars) {
  const int bytes = tensor.element_bytes;
  const CUtensorMapDataType type = bytes == 4   ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  CUtensorMap map{};
  const CUresult status =
      encoder(&map, type, tensor.sizes.size(), address, as<cuuint64_t>(tensor.sizes).data(),
              as<cuuint64_t>(tensor.strides, bytes).data(), particulars...,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw CudaError(
        fmt::format("CUDA failed with error {} at a tensor map. Disable the passes "
                    "\"attention\", \"low-rank\", \"transposes\" and \"large-products\".",
                    static_cast<int>(status)));
  }
  return std::bit_cast<TensorMap>(map);
}

}  // namespace

TensorMap make_tensor_map(void* address, const TensorBoxes& boxes) {
  static auto* const encoder =
      from_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  return encode_with(encoder, address, boxes,
                     as<cuuint32_t>(std::array{boxes.box[0], boxes.box[1], 1, 1}).data(),
                     std::array<cuuint32_t, 4>{1, 1, 1, 1}.data());
}

TensorMap make_tensor_map(void* address, const TensorWindows& windows) {
  static auto* const encoder =
      from_driver<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const std::array<int64_t, 4> steps{1, windows.steps[0], windows.steps[1], 1};
  return encode_with(encoder, address, windows, as<int>(windows.first_corner).data(),
                     as<int>(windows.last_corner).data(), 128 / windows.element_bytes, 128,
                     as<cuuint32_t>(steps).data());
}

}  // namespace stepgraph
