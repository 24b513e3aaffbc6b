#include "stepgraph/executor/compile.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/tests/graphs/ops/emulator/emulator.h"
#include "stepgraph/tests/graphs/ops/generated_kernels.h"
#include "stepgraph/tests/graphs/ops/random_program.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/support/dice.h"
#include "stepgraph/tests/support/tensors.h"

namespace stepgraph {
namespace {

using test::number;

constexpr int parts = 20;
constexpr int programs_each = 30;
constexpr int edge_programs_each = 6;         // of each kind
constexpr int64_t most_on_a_gpu = 4'000'000;  // elements, enough for each way of tiling a loop

// It is finite where unfused calls are, and at most twice as far from float64, give or take a few
// roundings of each of the program's `terms`: few elements may lie close to float64's by luck.
testing::AssertionResult is_as_good(const at::Tensor& fused, const at::Tensor& unfused,
                                    const at::Tensor& exact, double epsilon, int64_t terms) {
  if (fused.dtype() != unfused.dtype()) return testing::AssertionFailure() << "it has another type";
  if (!fused.isfinite().equal(unfused.isfinite())) {
    const auto count = [](const at::Tensor& tensor) { return number(tensor.isfinite().sum()); };
    return testing::AssertionFailure()
           << "it is finite elsewhere: in " << count(fused) << " places, against " << count(unfused)
           << " unfused and " << count(exact) << " in float64";
  }
  const at::Tensor finite = unfused.isfinite() & exact.isfinite();
  const auto size = [&](const at::Tensor& tensor) {
    return number(at::where(finite, tensor, 0).norm());
  };
  const double roundings = 8 * epsilon * std::max(size(exact), std::sqrt(terms));
  const double error = size(fused.to(at::kDouble) - exact);
  const double bound = 2 * size(unfused.to(at::kDouble) - exact) + roundings;
  if (error <= bound) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "its error is " << error << " of " << size(exact) << ", and the bound is " << bound;
}

testing::AssertionResult is_equal(const at::Tensor& fused, const at::Tensor& unfused) {
  const at::Tensor differs = (fused != unfused) & ~(fused.isnan() & unfused.isnan());
  if (fused.dtype() == unfused.dtype() && number(differs.sum()) == 0)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "it differs in " << number(differs.sum()) << " places";
}

// Programs of layers get generated matmuls, chains and groups wherever those can run.
// Every fifth has no room, and so computes again all that it can.
Executor compiled(const test::RandomProgram& program, int seed, c10::Device device,
                  int most_cluster) {
  const Target target = program.has_layers() ? test::dice(seed, most_cluster) : Target();
  return {[&](const Inputs&) { return program.run(); },
          {},
          {.device = device,
           .passes = {.room = seed % 5 == 4 ? std::optional<int64_t>(0) : std::nullopt,
                      .target = target},
           .order_seed = seed,
           .check = false}};
}

void compare(int seed, c10::Device device, int64_t most_elements, int most_cluster) {
  const test::RandomProgram program(seed, device, most_elements);
  SCOPED_TRACE(program.describe());
  const MathModeGuard math({.tf32_matmul = program.uses_tf32()});
  Executor executor = compiled(program, seed, device, most_cluster);
  const std::vector<at::Tensor> fused = executor.replay().outputs();
  const std::vector<at::Tensor> unfused = program.run();
  const std::vector<at::Tensor> exact = program.run(true);
  ASSERT_EQ(fused.size(), exact.size());
  for (size_t i = 0; i < fused.size(); ++i) {
    EXPECT_TRUE(program.is_at_thresholds() ? is_equal(fused[i], unfused[i])
                                           : is_as_good(fused[i], unfused[i], exact[i],
                                                        program.epsilon(), exact[0].numel()))
        << "result " << i;
  }
}

// In parts, which can run side by side.
class FusedPrograms : public testing::TestWithParam<std::tuple<std::string, int>> {
 protected:
  void SetUp() override {
    if (on_gpu()) {
      REQUIRE_GPU();
    }
  }

  static bool on_gpu() { return std::get<0>(GetParam()) == "gpu"; }

  static void compare_part(int first_seed, int count) {
    const c10::Device device = on_gpu() ? c10::Device(c10::kCUDA, 0) : c10::kCPU;
    for (int i = 0; i < count; ++i) {
      compare(first_seed + std::get<1>(GetParam()) * count + i, device,
              on_gpu() ? most_on_a_gpu : test::RandomProgram::most_on_a_cpu,
              test::most_cluster(on_gpu()));
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, FusedPrograms,
                         testing::Combine(testing::Values("cpu", "gpu"), testing::Range(0, parts)),
                         [](const auto& run) {
                           return std::to_string(std::get<1>(run.param)) + "_" +
                                  std::get<0>(run.param);
                         });

TEST_P(FusedPrograms, AreAsCloseToFloat64AsUnfusedOnes) {
  compare_part(0, programs_each);
}

TEST_P(FusedPrograms, KeepTheirDigitsBesideLargeMeans) {
  compare_part(test::RandomProgram::first_with_large_means, edge_programs_each);
}

TEST_P(FusedPrograms, EqualUnfusedOnesAtThresholds) {
  compare_part(test::RandomProgram::first_at_thresholds, edge_programs_each);
}

TEST_P(FusedPrograms, GatherAndScatterRows) {
  compare_part(test::RandomProgram::first_with_lookups, edge_programs_each);
}

TEST_P(FusedPrograms, CutRowsIntoPieces) {
  compare_part(test::RandomProgram::first_with_pieces, edge_programs_each);
}

// Goes through all seeds without layers, in an order whose start has some of each kind.
int mixed_seed(int count) {
  return count * 49 % test::RandomProgram::first_with_layers;
}

// Each turn of --gtest_repeat takes new programs.
TEST(GeneratedKernels, AreAsCloseToFloat64UnderEmulation) {
  static int count = 0;
  const test::EmulatedLoops emulator;
  for (int i = 0; i < 10; ++i) compare(mixed_seed(count++), c10::kCPU, most_on_a_gpu, 1);
  EXPECT_GT(emulator.launches(), 0);
}

TEST(GeneratedKernels, HoldAtTheEdgesUnderEmulation) {
  static int count = 0;
  const test::EmulatedLoops emulator;
  for (int i = 0; i < 4; ++i, ++count) {
    for (const int first :
         {test::RandomProgram::first_with_large_means, test::RandomProgram::first_at_thresholds}) {
      compare(first + count, c10::kCPU, test::RandomProgram::most_on_a_cpu, 1);
    }
  }
  EXPECT_GT(emulator.launches(), 0);
}

TEST(GeneratedKernels, GatherAndScatterRowsUnderEmulation) {
  static int seed = test::RandomProgram::first_with_lookups;
  const test::EmulatedLoops emulator;
  for (int i = 0; i < 4; ++i, ++seed) {
    compare(seed, c10::kCPU, test::RandomProgram::most_on_a_cpu, 1);
    const test::RandomProgram program(seed, c10::kCPU);
    EXPECT_TRUE(test::kernels_compile(compiled(program, seed, c10::kCPU, 1).plan().program, 90));
  }
  EXPECT_GT(emulator.launches(), 0);
}

TEST(GeneratedKernels, CutRowsIntoPiecesUnderEmulation) {
  static int seed = test::RandomProgram::first_with_pieces;
  const test::EmulatedLoops emulator;
  for (int i = 0; i < 4; ++i) compare(seed++, c10::kCPU, test::RandomProgram::most_on_a_cpu, 1);
  EXPECT_GT(emulator.launches(), 0);
}

TEST(GeneratedMatmuls, AreAsCloseToFloat64UnderEmulation) {
  static int seed = test::RandomProgram::first_with_layers;
  constexpr int64_t most_elements = 10'000;
  const test::EmulatedLoops emulator;
  for (int i = 0; i < 4; ++i) compare(seed++, c10::kCPU, most_elements, 1);
  EXPECT_GT(emulator.launches(), 0);
}

TEST(GeneratedMatmuls, OfRandomProgramsCompileWithoutADevice) {
  for (int i = 0; i < 6; ++i) {
    const int seed = test::RandomProgram::first_with_layers + i;
    const test::RandomProgram program(seed, c10::kCPU);
    const MathModeGuard math({.tf32_matmul = program.uses_tf32()});
    const Executor executor = compiled(program, seed, c10::kCPU, i % 2 == 0 ? 1 : 8);
    EXPECT_TRUE(test::kernels_compile(executor.plan().program, i % 2 == 0 ? 80 : 90))
        << program.describe();
  }
}

TEST(GeneratedKernels, OfRandomProgramsCompileWithoutADevice) {
  for (int i = 0; i < 24; ++i) {
    const test::RandomProgram program(mixed_seed(i), c10::kCPU);
    const Executor executor([&](const Inputs&) { return program.run(); }, {}, {.check = false});
    EXPECT_TRUE(test::kernels_compile(executor.plan().program, i % 2 == 0 ? 80 : 90))
        << program.describe();
  }
}

TEST(GpuFusedPrograms, ReachPastTwoToThe31Elements) {
  REQUIRE_GPU();
  constexpr int64_t columns = 1031;
  constexpr int64_t rows = (int64_t{1} << 31) / columns + 999;
  const at::Tensor big =
      at::randint(-3, 4, {rows, columns}, at::dtype(at::kBFloat16).device(at::kCUDA));
  const at::Tensor shift = at::randint(-3, 4, {columns}, big.options());
  const auto step = [&](const Inputs&) {  // whole numbers, so that any order of sums is exact
    const at::Tensor value = (big + shift).relu() - 1;
    return std::vector{value, value.sum(1, false, at::kFloat), value.sum(0, false, at::kFloat)};
  };
  Executor executor(step, {}, {.device = big.device(), .check = false});
  EXPECT_LE(executor.plan().program.nodes.size(), 2);
  const std::vector<at::Tensor> fused = executor.replay().outputs();
  const std::vector<at::Tensor> unfused = step({});
  for (size_t i = 0; i < fused.size(); ++i) EXPECT_TRUE(fused[i].equal(unfused[i])) << i;
}

}  // namespace
}  // namespace stepgraph
