#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace stepgraph::test {

struct Call;

/// A random chain of the calls that become loops and matmuls, with its backward pass.
class RandomProgram {
 public:
  static constexpr int64_t most_on_a_cpu = 100'000;
  /// From this seed on, programs are mostly layers with a weight.
  static constexpr int first_with_layers = 480;
  /// From this one on, they gather and scatter whole rows.
  static constexpr int first_with_lookups = 500'000;
  /// From this one on, they cut rows into heads and pieces, permute them and join them again.
  static constexpr int first_with_pieces = 750'000;
  /// From this one on, they take norms and statistics of large and nearly constant values.
  static constexpr int first_with_large_means = 1'000'000;
  /// From this one on, they take values at thresholds through calls that leave no freedom in
  /// rounding.
  static constexpr int first_at_thresholds = 2'000'000;

  RandomProgram(uint64_t seed, c10::Device device, int64_t most_elements = most_on_a_cpu);

  /// Some of its values, and then its gradients. `exact` computes it in float64 throughout.
  std::vector<at::Tensor> run(bool exact = false) const;

  bool has_layers() const { return seed_ >= first_with_layers && seed_ < first_with_lookups; }
  bool has_lookups() const { return seed_ >= first_with_lookups && seed_ < first_with_pieces; }
  bool has_pieces() const { return seed_ >= first_with_pieces && seed_ < first_with_large_means; }
  bool has_large_means() const { return seed_ >= first_with_large_means && !is_at_thresholds(); }
  bool is_at_thresholds() const { return seed_ >= first_at_thresholds; }
  /// The caller turns it on.
  bool uses_tf32() const { return has_layers() && seed_ % 3 == 0; }
  /// The rounding error of its coarsest type.
  double epsilon() const;
  std::string describe() const;

 private:
  at::Tensor leaf_values(int64_t rows, int64_t columns, const at::Generator& generator) const;

  uint64_t seed_;
  std::vector<at::ScalarType> types_;
  std::vector<at::Tensor> leaves_;
  at::Tensor labels_;
  at::Tensor weights_;
  std::vector<const Call*> calls_;
};

}  // namespace stepgraph::test
