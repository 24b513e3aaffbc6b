#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace stepgraph::test {

/// A random chain of the calls that become loops and matrix products, with its backward pass.
class RandomProgram {
 public:
  static constexpr int64_t most_on_a_cpu = 100'000;

  RandomProgram(uint64_t seed, c10::Device device, int64_t most_elements = most_on_a_cpu);

  /// Some of its values, and then its gradients. `exact` computes it in float64 throughout.
  std::vector<at::Tensor> run(bool exact = false) const;

  /// The rounding error of its coarsest type.
  double epsilon() const;
  std::string describe() const;

 private:
  uint64_t seed_;
  std::vector<at::ScalarType> types_;
  std::vector<at::Tensor> leaves_;
  at::Tensor labels_;
  at::Tensor weights_;
  std::vector<size_t> calls_;
};

}  // namespace stepgraph::test
