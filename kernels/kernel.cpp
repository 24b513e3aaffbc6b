#include "stepgraph/kernels/kernel.h"

#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "stepgraph/support/cuda.h"

namespace stepgraph {
namespace {

int capability_of(int gpu) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, gpu), "reading the compute capability");
    return value;
  };
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
         attribute(cudaDevAttrComputeCapabilityMinor);
}

cudaKernel_t load_image(const KernelImage& image) {
  const RelaxedCapture relaxed;
  cudaLibrary_t library = nullptr;
  cudaKernel_t kernel = nullptr;
  cudaFuncAttributes attributes{};
  cudaError_t status =
      cudaLibraryLoadData(&library, image.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (status == cudaSuccess) status = cudaLibraryGetKernel(&kernel, library, image.symbol.c_str());
  // Asking about a kernel loads it now. At its first launch, loading could wait for the GPU.
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, kernel);
  check_cuda(status, "loading " + image.symbol);
  return kernel;
}

struct Loaded {
  KernelImage image;  // CUDA may read it again later
  std::optional<Kernel> kernel;
};

std::mutex loading;

// The caller holds `loading`.
Loaded& entry_for(int gpu, const KernelSource& source) {
  static std::map<std::tuple<int, std::string, std::string>, Loaded> all;
  return all[{gpu, source.name, source.text}];
}

}  // namespace

int compute_capability() {
  return capability_of(current_gpu());
}

Kernel Kernel::load(const KernelSource& source) {
  const int gpu = current_gpu();
  const std::scoped_lock lock(loading);
  Loaded& loaded = entry_for(gpu, source);
  if (!loaded.kernel) {
    const int capability = capability_of(gpu);
    if (loaded.image.code.empty()) loaded.image = compile_kernel(source, capability);
    loaded.kernel = Kernel(load_image(loaded.image), /*can_start_early=*/capability >= 90);
  }
  return *loaded.kernel;
}

void Kernel::load_all(const std::vector<KernelSource>& sources) {
  const int gpu = current_gpu();
  const std::scoped_lock lock(loading);
  std::vector<Loaded*> entries;
  std::vector<KernelSource> missing;
  for (const KernelSource& source : sources) {
    Loaded* entry = &entry_for(gpu, source);
    if (!entry->image.code.empty() || std::ranges::count(entries, entry) > 0) continue;
    entries.push_back(entry);
    missing.push_back(source);
  }
  std::vector<KernelImage> images = compile_kernels(missing, capability_of(gpu));
  for (size_t i = 0; i < images.size(); ++i) entries[i]->image = std::move(images[i]);
}

cudaGraphNode_t Kernel::add_to(cudaGraph_t graph, Grid grid, void** parameters) const {
  const cudaKernelNodeParams launch{.func = kernel_,
                                    .gridDim = dim3(grid.blocks),
                                    .blockDim = dim3(grid.threads),
                                    .kernelParams = parameters};
  cudaGraphNode_t node = nullptr;
  check_cuda(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &launch),
             "adding a kernel to a graph");
  return node;
}

void Kernel::launch_with(Grid grid, cudaStream_t stream, void** parameters) const {
  if (grid.shared_bytes > 0) {
    check_cuda(cudaFuncSetAttribute(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    grid.shared_bytes),
               "reserving shared memory");
  }
  std::vector<cudaLaunchAttribute> attributes;
  if (grid.early && can_start_early_) {
    attributes.push_back({.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                          .val = {.programmaticStreamSerializationAllowed = 1}});
  }
  if (grid.cluster > 1) {
    attributes.push_back({.id = cudaLaunchAttributeClusterDimension,
                          .val = {.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1}}});
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = static_cast<unsigned>(attributes.size())};
  check_cuda(cudaLaunchKernelExC(&config, kernel_, parameters), "launching a kernel");
}

}  // namespace stepgraph
