// Matrix products through cuBLASLt.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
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
};

class Matmul {
 public:
  /// For the current device.
  explicit Matmul(const MatmulShape& shape);
  ~Matmul();
  Matmul(const Matmul&) = delete;
  Matmul& operator=(const Matmul&) = delete;

  /// cuBLASLt's own favourite comes first. There may be none.
  std::vector<MatmulAlgorithm> algorithms(int most) const;
  void launch(const MatmulAlgorithm& algorithm, const MatmulOperands& operands,
              cudaStream_t stream) const;

  /// The library's version and the current device's kind, which a remembered algorithm is good for.
  static std::string platform();

 private:
  struct Descriptors;

  MatmulShape shape_;
  std::unique_ptr<Descriptors> descriptors_;
};

}  // namespace stepgraph
