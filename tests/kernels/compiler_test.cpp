#include "stepgraph/kernels/compiler.h"

#include <filesystem>

#include "stepgraph/kernels/disk_cache.h"
#include "stepgraph/kernels/kernel.h"
#include "stepgraph/kernels/marks.h"
#include "stepgraph/kernels/optimizer.h"
#include "stepgraph/kernels/small_matmul.h"
#include "stepgraph/kernels/transfer.h"
#include "stepgraph/support/error.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

using test::throws;

TEST(Kernels, AllCompileWithoutADevice) {
  for (const auto& [capacity, capability] : {std::pair(small_table, 80), {large_table, 90}}) {
    std::vector<KernelSource> sources = optimizer_kernels(capacity);
    sources.push_back(transfer_kernel(capacity));
    for (const char* name : {"stamp", "mark", "gate", "occupy"})
      sources.push_back(marks_kernel(name));
    for (const KernelSource& source : sources) {
      EXPECT_THAT(compile_kernel(source, capability).code, testing::StartsWith("\177ELF"))
          << source.name;
    }
  }
}

TEST(Kernels, SmallProductsCompileInEachTypeAndLayout) {
  std::vector<KernelSource> sources;
  for (const Element element : {Element::f32, Element::bf16, Element::f16}) {
    for (const int64_t size : {27, 256}) {
      for (const bool by_rows : {false, true}) {
        const MatrixLayout square{by_rows, size};
        const MatmulShape shape{element,      true,   1,      size, size, size,
                                {true, size}, square, square, 16,   true};
        for (const MatmulTile& tile : small_matmul_tiles(shape))
          sources.push_back(small_matmul_kernel(shape, tile));
      }
    }
  }
  ASSERT_EQ(sources.size(), 24);
  for (const KernelImage& image : compile_kernels(sources, 80)) {
    EXPECT_THAT(image.code, testing::StartsWith("\177ELF"));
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
