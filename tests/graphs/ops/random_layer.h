#pragma once

#include <random>

#include <torch/csrc/autograd/autograd.h>

#include "stepgraph/executor/compile.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/support/dice.h"
#include "stepgraph/tests/support/tensors.h"

namespace stepgraph::test {

using at::Tensor;
using Tensors = std::vector<Tensor>;

class RandomLayer {
 public:
  RandomLayer(int seed, c10::Device device) : seed_(seed), random_(seed), device_(device) {
    at::manual_seed(seed);
  }

  int64_t one_of(const std::vector<int64_t>& choices) {
    return choices[random_() % choices.size()];
  }

  void add_leaf(at::IntArrayRef sizes, double scale = 1,
                at::MemoryFormat layout = at::MemoryFormat::Contiguous) {
    leaves_.push_back((at::randn(sizes) * scale).to(device_).contiguous(layout));
  }

  // The layer gets the leaves in `type`. Its result and gradients have to be at most twice as far
  // from float64's as eager's are. Returns the program.
  Program compare(at::ScalarType type, const std::function<Tensor(const Tensors&)>& layer,
                  std::optional<int64_t> room = {}) const {
    const auto run = [&](at::ScalarType as) {
      const Tensors own =
          mapped(leaves_, [](auto& each) { return each.detach().requires_grad_(); });
      const Tensor result = layer(mapped(own, [&](const Tensor& each) { return each.to(as); }));
      const Tensor loss = result.dim() == 0 ? result : result.to(at::kDouble).sin().sum();
      Tensors all = torch::autograd::grad({loss}, own);
      all.push_back(result.detach());
      return all;
    };
    const MathModeGuard math({.tf32_matmul = tf32, .tf32_convolution = tf32});
    Target target = dice(seed_, 1);
    target.capability = capability;
    const auto as_on_a_gpu = [&](Program program) {
      for (Node& node : program.nodes) node.math.tf32_matmul = node.math.tf32_convolution = tf32;
      return program;
    };
    Executor executor([&](const Inputs&) { return run(type); }, {},
                      {.device = device_,
                       .passes = {.disabled = disabled,
                                  .extra = {{"tf32", as_on_a_gpu}},
                                  .room = room,
                                  .target = target},
                       .order_seed = seed_,
                       .check = false});
    const Tensors fused = executor.replay().outputs();
    const Tensors eager = run(type);
    const Tensors wanted = run(at::kDouble);
    const double rounding = type == at::kBFloat16       ? 0x1p-7
                            : type == at::kHalf || tf32 ? 0x1p-10
                                                        : 1e-5;
    for (size_t i = 0; i < wanted.size(); ++i) {
      const auto error = [&](const Tensors& all) { return number((all[i] - wanted[i]).norm()); };
      EXPECT_LE(error(fused), 2 * error(eager) + rounding * number(wanted[i].norm()))
          << "seed " << seed_ << ", result " << i << " of " << wanted[i].sizes();
    }
    return executor.plan().program;
  }

  std::vector<std::string> disabled{"products"};
  int capability = 0;
  bool tf32 = false;

 private:
  int seed_;
  std::mt19937_64 random_;
  c10::Device device_;
  Tensors leaves_;
};

inline int64_t count_of(const Program& program, std::string_view op) {
  return std::ranges::count(program.nodes, op, &Node::op);
}

inline at::ScalarType type_for(int seed) {
  return std::array{at::kBFloat16, at::kFloat, at::kHalf}.at(seed % 3);
}

}  // namespace stepgraph::test
