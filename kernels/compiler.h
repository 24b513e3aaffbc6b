#pragma once

#include <string>
#include <vector>

namespace stepgraph {

struct KernelSource {
  std::string text;  ///< may include the files of kernels/device by name
  std::string name;  ///< of the kernel, with its template arguments
};

struct KernelImage {
  std::string symbol;
  std::string code;  ///< a cubin, or PTX for a GPU that is newer than NVRTC
};

/// Compiles with NVRTC for a compute capability such as 90, or takes the result from the disk
/// cache. It needs no GPU. Throws CudaError with the compiler's log.
KernelImage compile_kernel(const KernelSource& source, int capability);

/// The same for several, on as many threads as there are cores.
std::vector<KernelImage> compile_kernels(const std::vector<KernelSource>& sources, int capability);

}  // namespace stepgraph
