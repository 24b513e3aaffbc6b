#pragma once

#include <vector>

#include <cuda_runtime_api.h>

#include "stepgraph/kernels/compiler.h"
#include "stepgraph/kernels/device/transfer.cuh"

namespace stepgraph {

/// With `ring.progress`, it first takes the next slot of the ring, so it needs an item.
void launch_transfer(const std::vector<device::TransferItem>& items, const device::Ring& ring,
                     cudaStream_t stream);

KernelSource transfer_kernel(int capacity);

/// After the launch that fetches a slot.
void launch_fetch_ahead(const device::Ring& ring, cudaStream_t stream);
KernelSource fetch_ahead_kernel();

}  // namespace stepgraph
