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
  unsigned long long replays;
  unsigned long long is_ahead;  // the last replay has fetched this one's slot
};

/// Pinned host memory with one slot for each replay that may be queued. Once a replay is launched,
/// the word after its slot holds its number, from 1.
struct Ring {
  const unsigned long long* words;
  int slot_words;
  int slots;
  unsigned long long* current;  // on the device: a copy of this replay's slot
  unsigned long long* ahead;    // and room for one of the next replay's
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

__device__ inline const volatile unsigned long long* next_slot(const Ring& ring) {
  return ring.words + ring.progress->replays % ring.slots * (ring.slot_words + 1);
}

/// Makes the copy for later launches. All of a block's threads call it.
__device__ inline void take_slot(const Ring& ring, const volatile unsigned long long* slot) {
  for (int i = threadIdx.x; i < ring.slot_words; i += block_threads) ring.current[i] = slot[i];
  __syncthreads();
  if (threadIdx.x == 0) ++ring.progress->replays;
}

/// Takes the bus off the next replay's critical path, if the host has launched that one by now.
__global__ void __launch_bounds__(block_threads) fetch_ahead(Ring ring) {
  const volatile unsigned long long* slot = next_slot(ring);
  const bool launched =
      __syncthreads_or(threadIdx.x == 0 && slot[ring.slot_words] == ring.progress->replays + 1);
  if (threadIdx.x == 0) ring.progress->is_ahead = launched;
  if (!launched || threadIdx.x >= ring.slot_words) return;
  __threadfence_system();
  for (int i = threadIdx.x; i < ring.slot_words; i += block_threads) ring.ahead[i] = slot[i];
}

/// Reads of one host address queue up on the bus, at about 1 µs a block. So the block that begins
/// first fetches the slot for all. It is running by then, so waiting for it cannot deadlock.
__device__ inline void fetch_slot(const Ring& ring) {
  __shared__ unsigned long long ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(&ring.progress->blocks_begun, 1);
  __syncthreads();
  const unsigned long long turn = ticket / gridDim.x;
  volatile unsigned long long* fetched = &ring.progress->slots_fetched;
  if (ticket % gridDim.x == 0) {
    take_slot(ring, next_slot(ring));
    __threadfence();
    if (threadIdx.x == 0) *fetched = turn + 1;
  } else if (threadIdx.x == 0) {
    while (*fetched <= turn) __nanosleep(40);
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
  // Loaded beside the flag, and not after it.
  unsigned long long changing = ring.progress != nullptr ? ring.ahead[item.word] : 0;
  const bool is_ahead = ring.progress != nullptr && ring.progress->is_ahead != 0;
  if (ring.progress != nullptr && !is_ahead) fetch_slot(ring);
  const unsigned long long* word = (is_ahead ? ring.ahead : ring.current) + item.word;
  if (!is_ahead) changing = *word;
  if (item.direction == Direction::load_words)
    changing = reinterpret_cast<unsigned long long>(word);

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
  if (is_ahead && blockIdx.x == gridDim.x - 1) take_slot(ring, ring.ahead);
}

#endif

}  // namespace stepgraph::device
