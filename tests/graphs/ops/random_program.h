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
  /// From this seed on, programs are mostly layers with a weight.
  static constexpr uint64_t first_with_layers = 480;

  RandomProgram(uint64_t seed, c10::Device device, int64_t most_elements = most_on_a_cpu);

  /// Some of its values, and then its gradients. `exact` computes it in float64 throughout.
  std::vector<at::Tensor> run(bool exact = false) const;

  bool has_layers() const { return seed_ >= first_with_layers; }
  /// The caller turns it on.
  bool uses_tf32() const { return has_layers() && seed_ % 3 == 0; }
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
