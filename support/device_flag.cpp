#include "stepgraph/support/device_flag.h"

#include "stepgraph/support/cuda.h"

namespace stepgraph {

std::shared_ptr<int> make_device_flag() {
  constexpr size_t page = size_t{64} << 10;  // so that no other data moves with it
  constexpr std::string_view doing = "making a flag for the GPU";
  const int gpu = current_gpu();
  int concurrent = 0;
  check_cuda(cudaDeviceGetAttribute(&concurrent, cudaDevAttrConcurrentManagedAccess, gpu), doing);
  std::shared_ptr<void> memory;
  if (concurrent != 0) {
    void* managed = nullptr;
    check_cuda(cudaMallocManaged(&managed, page), doing);
    memory.reset(managed, cudaFree);
    check_cuda(cudaMemAdvise(managed, page, cudaMemAdviseSetReadMostly,
                             {.type = cudaMemLocationTypeDevice, .id = gpu}),
               doing);
  } else {
    const auto pinned = std::make_shared<PinnedMemory>(make_pinned(sizeof(int)));
    memory = std::shared_ptr<void>(pinned, pinned->get());
  }
  std::shared_ptr<int> flag = std::static_pointer_cast<int>(memory);
  *flag = 0;
  return flag;
}

}  // namespace stepgraph
