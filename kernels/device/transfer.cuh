// Copies between a graph's fixed addresses and what changes with each replay.
#pragma once

#include "table.cuh"

#ifdef __CUDACC_RTC__
#include "overlap.cuh"
#endif

namespace stepgraph::device {

/// How far the launches that fetch a slot have come. It starts as zeros.
struct RingProgress {
  unsigned long long blocks_begun;
  unsigned long long slots_fetched;
};

/// Pinned host memory with one slot for each replay that may be queued.
struct Ring {
  const unsigned long long* words;
  int slot_words;
  int slots;
  unsigned long long* current;  // on the device: a copy of this replay's slot
  RingProgress* progress;       // null for a launch that finds the copy made
};

enum class Direction : int {
  load_words,  // the slot holds the value
  load,        // the slot holds its address
  store,       // the slot holds the address that it goes to
};

struct TransferItem {
  char* fixed;
  long long bytes;
  int word;  // within the slot
  Direction direction;
};

#ifdef __CUDACC_RTC__

/// Copies as many whole units as there are, and returns their size.
template <typename Unit>
__device__ long long copy_units(char* to, const char* from, long long bytes, long long thread,
                                long long threads) {
  const long long units = bytes / sizeof(Unit);
  for (long long i = thread; i < units; i += threads) {
    reinterpret_cast<Unit*>(to)[i] = reinterpret_cast<const Unit*>(from)[i];
  }
  return units * sizeof(Unit);
}

/// Reads of one host address queue up on the bus, at about 1 µs a block. So the block that begins
/// first fetches the slot for all. It is running by then, so waiting for it cannot deadlock.
__device__ inline void fetch_slot(const Ring& ring) {
  __shared__ unsigned long long ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(&ring.progress->blocks_begun, 1);
  __syncthreads();
  const unsigned long long replay = ticket / gridDim.x;
  volatile unsigned long long* fetched = &ring.progress->slots_fetched;
  if (ticket % gridDim.x == 0) {
    const volatile unsigned long long* slot = ring.words + replay % ring.slots * ring.slot_words;
    for (int i = threadIdx.x; i < ring.slot_words; i += block_threads) ring.current[i] = slot[i];
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) *fetched = replay + 1;
  } else if (threadIdx.x == 0) {
    while (*fetched <= replay) __nanosleep(40);
    __threadfence();
  }
  __syncthreads();
}

template <int capacity>
__global__ void __launch_bounds__(block_threads)
    transfer(const __grid_constant__ Table<TransferItem, capacity> table, Ring ring) {
  const int which = table.find(blockIdx.x);
  const TransferItem& item = table.items[which];
  const int block = static_cast<int>(blockIdx.x) - table.begin(which);

  await_earlier_kernels();
  if (ring.progress != nullptr) fetch_slot(ring);
  const unsigned long long* word = ring.current + item.word;
  const unsigned long long changing =
      item.direction == Direction::load_words ? reinterpret_cast<unsigned long long>(word) : *word;

  const bool stores = item.direction == Direction::store;
  char* to = stores ? reinterpret_cast<char*>(changing) : item.fixed;
  const char* from = stores ? item.fixed : reinterpret_cast<const char*>(changing);
  const long long thread = block * block_threads + threadIdx.x;
  const long long threads = (table.ends[which] - table.begin(which)) * block_threads;
  const unsigned long long addresses = changing | reinterpret_cast<unsigned long long>(item.fixed);
  long long done = 0;
  if (addresses % 16 == 0) {
    done = copy_units<uint4>(to, from, item.bytes, thread, threads);
  } else if (addresses % 4 == 0) {
    done = copy_units<unsigned>(to, from, item.bytes, thread, threads);
  }
  copy_units<char>(to + done, from + done, item.bytes - done, thread, threads);
}

#endif

}  // namespace stepgraph::device
