#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include <c10/core/Allocator.h>

namespace stepgraph {

/// While it lives, `answer` takes this thread's requests for GPU memory, and may pass them on to
/// torch's allocator. Other threads are not affected.
///
/// ATen calls allocate their own results and scratch, and many `out=` overloads allocate and then
/// copy. Answering their requests is the one way to put all of that where the plan wants it.
class AllocatorHook {
 public:
  using Answer = std::function<c10::DataPtr(size_t bytes, c10::Allocator& torch)>;

  explicit AllocatorHook(Answer answer);
  ~AllocatorHook();
  AllocatorHook(const AllocatorHook&) = delete;
  AllocatorHook& operator=(const AllocatorHook&) = delete;

 private:
  Answer answer_;
  const Answer* outer_;
};

/// An answer that frees nothing, and holds `owner` for as long as torch holds it.
c10::DataPtr lend(void* address, std::shared_ptr<void> owner, c10::Device gpu);

/// The sizes of the blocks that torch's allocator has free for the current stream, largest first.
/// Once its cache has been emptied, these lie beside live tensors and cannot go back to the GPU.
std::vector<int64_t> free_blocks(c10::DeviceIndex gpu);

}  // namespace stepgraph
