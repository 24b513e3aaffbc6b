// `stepgraph::matmul_`. Outside a capture, the first call of a shape times cuBLASLt's algorithms on
// its operands. The choice is kept for the process, and on disk.
#include "stepgraph/kernels/matmul.h"

#include <cstring>
#include <limits>
#include <mutex>

#include <ATen/ATen.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "stepgraph/graphs/torch/bridge.h"
#include "stepgraph/kernels/disk_cache.h"
#include "stepgraph/kernels/timing.h"
#include "stepgraph/support/cuda.h"
#include "stepgraph/support/environment.h"

namespace stepgraph {
namespace {

constexpr int most_candidates = 12;
constexpr double worthwhile = 0.98;  // a later candidate has to win by more than noise

struct Product {
  at::Tensor out;
  at::Tensor left;
  at::Tensor right;
  at::Tensor bias;
  bool relu = false;
};

struct Choice {
  MatmulAlgorithm algorithm;
  bool found = false;  // otherwise ATen multiplies
  bool relu = false;   // in the epilogue
};

int alignment_of(const at::Tensor& tensor) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) | 16;
  return 1 << std::countr_zero(address);
}

MatrixLayout layout_of(const at::Tensor& matrix) {
  const bool by_rows = matrix.stride(-1) == 1 && matrix.stride(-2) >= matrix.size(-1);
  return {by_rows, matrix.stride(by_rows ? -2 : -1), matrix.dim() == 3 ? matrix.stride(0) : 0,
          alignment_of(matrix)};
}

MatmulShape shape_of(const Product& product, bool relu) {
  const auto& [out, left, right, bias, wants_relu] = product;
  return {.element = out.scalar_type() == at::kFloat  ? Element::f32
                     : out.scalar_type() == at::kHalf ? Element::f16
                                                      : Element::bf16,
          .tf32 = out.scalar_type() == at::kFloat && current_math_mode().tf32_matmul,
          .batch = out.dim() == 3 ? out.size(0) : 1,
          .rows = out.size(-2),
          .columns = out.size(-1),
          .depth = left.size(-1),
          .out = layout_of(out),
          .left = layout_of(left),
          .right = layout_of(right),
          .bias_alignment = bias.defined() ? alignment_of(bias) : 0,
          .relu = relu};
}

at::Tensor workspace_for(const MatmulAlgorithm& algorithm, const Product& product) {
  return at::empty({algorithm.workspace_bytes}, product.out.options().dtype(at::kByte));
}

MatmulOperands operands_of(const Product& product, const at::Tensor& workspace) {
  return {product.out.data_ptr(), product.left.const_data_ptr(), product.right.const_data_ptr(),
          product.bias.defined() ? product.bias.const_data_ptr() : nullptr, workspace.data_ptr()};
}

void launch(const Product& product, const Choice& choice) {
  Matmul(shape_of(product, choice.relu))
      .launch(choice.algorithm, operands_of(product, workspace_for(choice.algorithm, product)),
              c10::cuda::getCurrentCUDAStream());
}

// An epilogue that turned NaN into 0 would hide a run that has diverged.
bool passes_nan(Product product, const Choice& choice) {
  product.left = at::empty_strided(product.left.sizes(), product.left.strides(), product.out.options());
  bytes_on(product.left.storage()).fill_(0xff);
  launch(product, choice);
  return product.out.select(-1, 0).isnan().all().item<bool>();
}

Choice favourite(const Product& product) {
  const std::vector<MatmulAlgorithm> all = Matmul(shape_of(product, false)).algorithms(1);
  return all.empty() ? Choice() : Choice{all[0], true};
}

Choice fastest(const Product& product, bool relu) {
  const Matmul matmul(shape_of(product, relu));
  Choice best;
  double least = std::numeric_limits<double>::infinity();
  for (const MatmulAlgorithm& algorithm : matmul.algorithms(most_candidates)) {
    const Choice choice{algorithm, true, relu};
    if (relu && !passes_nan(product, choice)) continue;
    const at::Tensor workspace = workspace_for(algorithm, product);
    const double time = time_in_graph(
        [&](cudaStream_t stream) { matmul.launch(algorithm, operands_of(product, workspace), stream); },
        c10::cuda::getCurrentCUDAStream());
    if (getenv("TUNE")) fmt::print(stderr, "{} {}\n", shape_of(product, relu).key(), time);
    if (time >= worthwhile * least) continue;
    best = choice;
    least = time;
  }
  return best;
}

Choice remembered_or_fastest(const Product& product, const std::string& shape) {
  const DiskCache cache(Environment::read().cache_folder);
  const std::string key = Matmul::platform() + " " + shape;
  Choice choice;
  if (const auto entry = cache.find(key); entry && entry->size() == sizeof(choice)) {
    std::memcpy(static_cast<void*>(&choice), entry->data(), sizeof(choice));
    return choice;
  }
  if (product.relu) choice = fastest(product, true);
  if (!choice.found) choice = fastest(product, false);
  cache.store(key, std::string(reinterpret_cast<const char*>(&choice), sizeof(choice)));
  return choice;
}

Choice choose(const Product& product) {
  if (current_math_mode().deterministic) return favourite(product);
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, Choice> choices;
  const std::pair<int, std::string> key(product.out.get_device(), shape_of(product, product.relu).key());
  const std::scoped_lock lock(mutex);
  if (const auto known = choices.find(key); known != choices.end()) return known->second;
  if (is_capturing(c10::cuda::getCurrentCUDAStream())) return favourite(product);
  return choices[key] = remembered_or_fastest(product, key.second);
}

void run_matmul(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                const std::optional<at::Tensor>& bias, bool relu) {
  const c10::DeviceGuard guard(out.device());
  const Product product{out, left, right, bias.value_or(at::Tensor()), relu};
  const Choice choice = out.is_cuda() ? choose(product) : Choice();
  if (choice.found) {
    launch(product, choice);
  } else if (product.bias.defined()) {
    out.copy_(at::addmm(product.bias, left, right));
  } else {
    out.copy_(out.dim() == 3 ? at::bmm(left, right) : at::mm(left, right));
  }
  if (relu && !choice.relu) out.relu_();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  library.def("matmul_(Tensor(a!) out, Tensor left, Tensor right, Tensor? bias, bool relu) -> ()",
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &run_matmul));
}

}  // namespace stepgraph
