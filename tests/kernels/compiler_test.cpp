#include "stepgraph/kernels/compiler.h"

#include <filesystem>

#include "stepgraph/executor/optim/kind.h"
#include "stepgraph/graphs/lower/update_rule.h"
#include "stepgraph/kernels/disk_cache.h"
#include "stepgraph/kernels/fill.h"
#include "stepgraph/kernels/kernel.h"
#include "stepgraph/kernels/marks.h"
#include "stepgraph/kernels/optimizer.h"
#include "stepgraph/kernels/transfer.h"
#include "stepgraph/support/error.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

using test::throws;

TEST(Kernels, AllCompileWithoutADevice) {
  for (const auto& [capacity, capability] : {std::pair(small_table, 80), {large_table, 90}}) {
    std::vector<KernelSource> sources =
        optimizer_kernels(UpdateRule::named("sgd").cuda(), capacity);
    sources.push_back(transfer_kernel(capacity));
    sources.push_back(fetch_ahead_kernel());
    for (const unsigned bytes : {1, 2, 4}) sources.push_back(fill_kernel(bytes));
    for (const char* name : {"stamp", "mark", "gate", "occupy"})
      sources.push_back(marks_kernel(name));
    for (const KernelSource& source : sources) {
      EXPECT_THAT(compile_kernel(source, capability).code, testing::StartsWith("\177ELF"))
          << source.name;
    }
  }
}

TEST(Kernels, OfEveryOptimizerCompileWithoutADevice) {
  for (const auto& [name, kind] : optimizer_kinds()) {
    for (const unsigned kept : {kind.kept({}), (1U << kind.moments.size()) - 1}) {
      const RuleSource& rule = UpdateRule::named(kind.rule_name(kept)).cuda();
      for (const KernelSource& source : optimizer_kernels(rule, small_table)) {
        EXPECT_THAT(compile_kernel(source, 90).code, testing::StartsWith("\177ELF")) << name;
      }
    }
  }
}

TEST(Kernels, ADeviceNewerThanTheCompilerGetsPtx) {
  EXPECT_THAT(compile_kernel(transfer_kernel(small_table), 990).code, testing::HasSubstr(".entry"));
}

TEST(Kernels, FailuresSayWhy) {
  EXPECT_THAT([] { compile_kernel({"__global__ void k() { oops; }", "k"}, 90); },
              throws<CudaError>("oops"));
  EXPECT_THAT([] { compile_kernel(transfer_kernel(small_table), 75); },
              throws<CudaError>("7.5", "8.0"));
}

TEST(DiskCache, ForgetsADamagedEntry) {
  const test::TemporaryFolder folder;
  const DiskCache cache(folder.path());
  EXPECT_EQ(cache.find("key"), std::nullopt);
  cache.store("key", "a long enough value");
  EXPECT_EQ(cache.find("key"), "a long enough value");
  EXPECT_EQ(cache.find("other"), std::nullopt);

  const std::filesystem::path entry = *std::filesystem::directory_iterator(folder.path());
  std::filesystem::resize_file(entry, std::filesystem::file_size(entry) - 1);
  EXPECT_EQ(cache.find("key"), std::nullopt);
}

}  // namespace
}  // namespace stepgraph
