// cuBLASLt counts by columns, so it gets the transposed product: outᵀ = rightᵀ × leftᵀ.
#include "stepgraph/kernels/matmul.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <mutex>

#include <cublasLt.h>
#include <fmt/format.h>

#include "stepgraph/support/cuda.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

constexpr uint64_t most_workspace_bytes = uint64_t{32} << 20;
constexpr int most_listed = 256;  // more suggestions or families than cuBLASLt has

using Layout = Handle<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Operation = Handle<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Preference = Handle<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw CudaError(fmt::format(
      "cuBLASLt failed at a matmul: {}. Disable the pass \"matmuls\" to leave it to torch.",
      cublasLtGetStatusString(status)));
}

// Handles last until the process ends.
cublasLtHandle_t library() {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[current_gpu()];
  if (handle != nullptr) return handle;
  const RelaxedCapture relaxed;
  check(cublasLtCreate(&handle));
  return handle;
}

template <typename Setter, typename Owner, typename Attribute, typename Value>
void set(Setter setter, const Owner& owner, Attribute attribute, Value value) {
  check(setter(owner.get(), attribute, static_cast<const void*>(&value), sizeof(Value)));
}

cudaDataType_t data_type(const MatmulShape& shape) {
  constexpr std::array types{CUDA_R_32F, CUDA_R_64F, CUDA_R_16BF, CUDA_R_16F};
  return types.at(static_cast<size_t>(shape.element));
}

cudaDataType_t result_type(const MatmulShape& shape) {
  return shape.adds ? CUDA_R_32F : data_type(shape);
}

cublasComputeType_t compute_type(const MatmulShape& shape) {
  return shape.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

// The newest comes first.
std::vector<int32_t> algorithm_ids(const MatmulShape& shape) {
  const cudaDataType_t type = data_type(shape);
  std::vector<int32_t> ids(most_listed);
  int found = 0;
  check(cublasLtMatmulAlgoGetIds(library(), compute_type(shape), CUDA_R_32F, type, type,
                                 result_type(shape), result_type(shape), most_listed, ids.data(),
                                 &found));
  ids.resize(found);
  std::ranges::sort(ids, std::greater());
  return ids;
}

Layout make_layout(const MatmulShape& shape, cudaDataType_t type, const MatrixLayout& matrix,
                   int64_t rows, int64_t columns) {
  cublasLtMatrixLayout_t raw = nullptr;
  check(cublasLtMatrixLayoutCreate(&raw, type, matrix.by_rows ? columns : rows,
                                   matrix.by_rows ? rows : columns, matrix.leading));
  Layout layout(raw);
  if (shape.batch == 1) return layout;
  const auto setter = cublasLtMatrixLayoutSetAttribute;
  set(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(shape.batch));
  set(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  return layout;
}

Operation make_operation(const MatmulShape& shape) {
  cublasLtMatmulDesc_t raw = nullptr;
  check(cublasLtMatmulDescCreate(&raw, compute_type(shape), CUDA_R_32F));
  Operation operation(raw);
  const auto setter = cublasLtMatmulDescSetAttribute;
  set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSA,
      shape.right.by_rows ? CUBLAS_OP_N : CUBLAS_OP_T);
  set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSB,
      shape.left.by_rows ? CUBLAS_OP_N : CUBLAS_OP_T);
  const auto biased = shape.relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS;
  const auto plain = shape.relu ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_DEFAULT;
  set(setter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, shape.bias_alignment > 0 ? biased : plain);
  // The heuristic looks at nothing of this address but its alignment.
  set(setter, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
      static_cast<uintptr_t>(shape.bias_alignment));
  return operation;
}

}  // namespace

std::string MatmulShape::key() const {
  std::string text = fmt::format("{} {} {}x{}x{}x{} {} {} {}", static_cast<int>(element), tf32,
                                 batch, rows, columns, depth, bias_alignment, relu, adds);
  for (const MatrixLayout& matrix : {out, left, right}) {
    text += fmt::format(" {},{},{},{}", matrix.by_rows, matrix.leading, matrix.batch_stride,
                        matrix.alignment);
  }
  return text;
}

MatmulPlatform MatmulPlatform::current() {
  const RelaxedCapture relaxed;
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, current_gpu()), "reading the GPU's name");
  return {static_cast<int64_t>(cublasLtGetVersion()), static_cast<const char*>(properties.name),
          properties.major * 10 + properties.minor, properties.multiProcessorCount,
          is_tf32_allowed()};
}

std::string MatmulPlatform::key() const {
  return fmt::format("cuBLASLt {} on {} with {} multiprocessors, TF32 {}", version, gpu,
                     multiprocessors, tf32_allowed ? "allowed" : "overridden");
}

// Algorithm 66 has two faults, both mended in cuBLAS 13.3.0, which comes with CUDA 13.2. On a GPU
// with tensor memory it goes wrong beside another kernel that uses that memory (NVIDIA's 5807900).
// There and on Hopper it goes wrong where a leading dimension's bytes overflow 32 bits (CUB-9572).
bool MatmulPlatform::is_faulty(int32_t algorithm, const MatmulShape& shape) const {
  if (algorithm != 66 || version >= 130300) return false;
  const bool has_tensor_memory = capability >= 100 && capability < 120;
  const int64_t leading = std::max({shape.out.leading, shape.left.leading, shape.right.leading});
  const int64_t bytes = leading * (result_type(shape) == CUDA_R_32F ? 4 : 2);
  return has_tensor_memory || (capability == 90 && bytes > std::numeric_limits<int32_t>::max());
}

bool MatmulPlatform::has_faulty_algorithm() const {
  return is_faulty(66, {});
}

struct Matmul::Descriptors {
  Operation operation;
  Layout out;
  Layout left;
  Layout right;
};

Matmul::Matmul(const MatmulShape& shape)
    : shape_(shape),
      descriptors_(std::make_unique<Descriptors>(Descriptors{
          make_operation(shape),
          make_layout(shape, result_type(shape), shape.out, shape.rows, shape.columns),
          make_layout(shape, data_type(shape), shape.left, shape.rows, shape.depth),
          make_layout(shape, data_type(shape), shape.right, shape.depth, shape.columns)})) {}

Matmul::~Matmul() = default;

// With no algorithm the matmul would be ATen's, and cuBLAS would choose the faulty one for it. So
// the search goes on, further down the list and then family by family.
std::vector<MatmulAlgorithm> Matmul::algorithms(int most, const MatmulPlatform& platform) const {
  const RelaxedCapture relaxed;
  const auto is_faulty = [&](const MatmulAlgorithm& algorithm) {
    return platform.is_faulty(algorithm.id, shape_);
  };
  std::vector<MatmulAlgorithm> all = suggestions(most);
  if (std::ranges::none_of(all, is_faulty)) return all;
  all = suggestions(most_listed);
  std::erase_if(all, is_faulty);
  if (all.empty()) {
    for (const int32_t id : algorithm_ids(shape_)) {
      std::ranges::remove_copy_if(suggestions(1, id), std::back_inserter(all), is_faulty);
    }
  }
  all.resize(std::min<size_t>(all.size(), most));
  return all;
}

std::vector<MatmulAlgorithm> Matmul::suggestions(int most, std::optional<int32_t> id) const {
  cublasLtMatmulPreference_t raw = nullptr;
  check(cublasLtMatmulPreferenceCreate(&raw));
  const Preference preference(raw);
  const auto setter = cublasLtMatmulPreferenceSetAttribute;
  set(setter, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most_workspace_bytes);
  set(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, shape_.right.alignment);
  set(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, shape_.left.alignment);
  set(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, shape_.out.alignment);
  set(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, shape_.out.alignment);
  if (shape_.element != Element::f32) {
    set(setter, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  }
  const auto& [operation, out, left, right] = *descriptors_;
  std::vector<cublasLtMatmulHeuristicResult_t> results(most);
  if (id) {
    set(setter, preference, CUBLASLT_MATMUL_PREF_SEARCH_MODE, CUBLASLT_SEARCH_LIMITED_BY_ALGO_ID);
    const cudaDataType_t type = data_type(shape_);
    if (cublasLtMatmulAlgoInit(library(), compute_type(shape_), CUDA_R_32F, type, type,
                               result_type(shape_), result_type(shape_), *id,
                               &results[0].algo) != CUBLAS_STATUS_SUCCESS) {
      return {};
    }
  }
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(library(), operation.get(), right.get(), left.get(), out.get(),
                                     out.get(), raw, most, results.data(), &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  check(status);
  results.resize(found);
  std::vector<MatmulAlgorithm> all;
  for (const cublasLtMatmulHeuristicResult_t& result : results) {
    if (result.state != CUBLAS_STATUS_SUCCESS) continue;
    all.push_back({std::bit_cast<decltype(MatmulAlgorithm::words)>(result.algo),
                   static_cast<int64_t>(result.workspaceSize)});
    check(cublasLtMatmulAlgoConfigGetAttribute(&result.algo, CUBLASLT_ALGO_CONFIG_ID,
                                               &all.back().id, sizeof(int32_t), nullptr));
  }
  return all;
}

void Matmul::launch(const MatmulAlgorithm& algorithm, const MatmulOperands& operands,
                    cudaStream_t stream) const {
  const auto& [operation, out, left, right] = *descriptors_;
  set(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.bias);
  const auto chosen = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm.words);
  const float one = 1;
  const float kept = shape_.adds ? 1 : 0;
  check(cublasLtMatmul(library(), operation.get(), &one, operands.right, right.get(), operands.left,
                       left.get(), &kept, operands.out, out.get(), operands.out, out.get(), &chosen,
                       operands.workspace, algorithm.workspace_bytes, stream));
}

}  // namespace stepgraph
