#include <torch/library.h>

#include "stepgraph/graphs/program/text.h"
#include "stepgraph/tests/graphs/ops/generated_kernels.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/support/tensors.h"
#include "stepgraph/trainer/job/job.h"
#include "stepgraph/trainer/job/profile.h"

namespace stepgraph {
namespace {

using test::repository_file;

struct Workload {
  std::string name;
  size_t nodes = 0;
  std::vector<std::string> overrides;  // to what a CPU can warm up
};

class Workloads : public testing::TestWithParam<Workload> {};

INSTANTIATE_TEST_SUITE_P(, Workloads,
                         testing::Values(Workload{"mlp", 17}, Workload{"dlrm", 46},
                                         Workload{"resnet18", 174, {"data.batch=2"}},
                                         Workload{"gpt-11m", 155, {"data.batch=2"}},
                                         Workload{"gpt2-124m",
                                                  339,
                                                  {"data.batch=2", "data.random.ids.shape=[136]",
                                                   "data.random.targets.shape=[136]"}}),
                         [](const auto& run) {
                           return run.param.name.substr(0, run.param.name.find('-'));
                         });

// Without AVX-512, torch's bf16 matmuls would take minutes to warm these steps up.
at::Tensor matmul_in_float32(const at::Tensor& left, const at::Tensor& right) {
  at::Tensor result = at::empty({left.size(0), right.size(1)});
  return at::mm_out(result, left.to(at::kFloat), right.to(at::kFloat)).to(left.dtype());
}

TEST_P(Workloads, HaveTheirNodeCountAndKernelsThatCompile) {
  torch::Library quick(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  quick.impl("mm", &matmul_in_float32);
  quick.impl("addmm", [](const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right,
                         const at::Scalar& beta, const at::Scalar& alpha) {
    return matmul_in_float32(left, right).mul_(alpha).add_(bias, beta);
  });
  const auto& [name, nodes, overrides] = GetParam();
  const Executor executor = Executor::from_yaml(
      repository_file("configs/" + name + ".yaml"),
      {.device = c10::kCPU, .overrides = overrides, .check = false, .exclusive_weights = true});
  EXPECT_EQ(executor.plan().program.nodes.size(), nodes);
  EXPECT_TRUE(test::kernels_compile(executor.plan().program, 90));
}

// A kernel that started too early would, now and then, read what another still writes.
TEST(GpuWorkloads, EndBitEqualAfter100000DeterministicReplays) {
  REQUIRE_GPU();
  for (const std::string name : {"mlp", "dlrm"}) {
    const auto train = [&] {
      Executor executor = Executor::from_yaml(
          repository_file("configs/" + name + ".yaml"),
          {.overrides = {"deterministic=true", "data.rows=8192"}, .exclusive_weights = true});
      EXPECT_THAT(to_text(executor.plan().program), testing::HasSubstr(" early "));
      for (int step = 0; step < 100'000; ++step) executor.replay();
      std::vector<at::Tensor> weights;
      for (const NamedTensor& entry : executor.job().model().state_dict())
        weights.push_back(entry.tensor.cpu());
      return weights;
    };
    EXPECT_TRUE(test::are_close(train(), train())) << name;
  }
}

DEVICE_SUITE(Profiles);

TEST_P(Profiles, HaveEachCallWithItsBytesAndOperationsAndTheLargestGapFirst) {
  const Profile result = profile(repository_file("configs/mlp.yaml"),
                                 {.device = device(), .passes = {.disabled = {"products"}}});
  int64_t calls = 0;
  for (const ProfileRow& row : result.rows) calls += row.count;
  EXPECT_EQ(calls, 28);
  EXPECT_TRUE(std::ranges::is_sorted(result.rows, std::greater(), &ProfileRow::gap_us));
  const auto layer = std::ranges::find(result.rows, "addmm+relu", &ProfileRow::call);
  ASSERT_NE(layer, result.rows.end());
  EXPECT_EQ(layer->count, 4);
  EXPECT_EQ(layer->operations, 2 * 256 * 256 * 256);
  EXPECT_EQ(layer->bytes, 4 * (3 * 256 * 256 + 256));
  EXPECT_GT(layer->us, 0);
  EXPECT_GE(layer->limit_us, layer->bytes / result.bytes_per_us);
}

}  // namespace
}  // namespace stepgraph
