// Matmuls through cuBLASLt.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <cuda_runtime_api.h>

#include "stepgraph/kernels/element.h"

namespace stepgraph {

struct MatrixLayout {
  bool by_rows = true;
  int64_t leading = 0;  ///< from one row to the next, or one column
  int64_t batch_stride = 0;
  int alignment = 16;  ///< of its address, in bytes, up to 16
};

/// out = left × right, where out is by rows. Sums are in float32 throughout.
struct MatmulShape {
  Element element = Element::f32;
  bool tf32 = false;
  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  MatrixLayout out;
  MatrixLayout left;
  MatrixLayout right;
  int bias_alignment = 0;  ///< 0 without a bias, which has an element for each column
  bool relu = false;
  bool adds = false;  ///< to what `out` holds, which is then float32 whatever the factors are

  /// Equal where one choice of algorithm serves both.
  std::string key() const;
};

struct MatmulOperands {
  void* out = nullptr;
  const void* left = nullptr;
  const void* right = nullptr;
  const void* bias = nullptr;
  void* workspace = nullptr;
};

struct MatmulAlgorithm {
  std::array<uint64_t, 8> words{};
  int64_t workspace_bytes = 0;
  int32_t id = 0;  ///< cuBLASLt's number for its family of kernels
};

/// What a choice of algorithm, or a time, depends on besides the call.
struct MatmulPlatform {
  int64_t version = 0;  ///< cuBLASLt's: 130100 for 13.1.0
  std::string gpu;
  int capability = 0;  ///< 90 for 9.0
  int multiprocessors = 0;
  bool tf32_allowed = true;

  /// With the current device.
  static MatmulPlatform current();
  std::string key() const;
  /// Whether cuBLAS's release notes say that this algorithm may give a wrong result here.
  bool is_faulty(int32_t algorithm, const MatmulShape& shape) const;
  /// Whether one may do so for any shape, small ones too.
  bool has_faulty_algorithm() const;
};

class Matmul {
 public:
  /// For the current device.
  explicit Matmul(const MatmulShape& shape);
  ~Matmul();

  /// cuBLASLt's own favourite comes first. None is faulty on `platform`, and there may be none.
  std::vector<MatmulAlgorithm> algorithms(
      int most, const MatmulPlatform& platform = MatmulPlatform::current()) const;
  void launch(const MatmulAlgorithm& algorithm, const MatmulOperands& operands,
              cudaStream_t stream) const;

 private:
  struct Descriptors;

  /// cuBLASLt's best of all, or of one family.
  std::vector<MatmulAlgorithm> suggestions(int most, std::optional<int32_t> id = {}) const;

  MatmulShape shape_;
  std::unique_ptr<Descriptors> descriptors_;
};

}  // namespace stepgraph
