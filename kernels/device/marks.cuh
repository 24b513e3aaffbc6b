// What a communicator runs beside NCCL's kernels. The host includes this file too.
#pragma once

#include "gates.cuh"

namespace stepgraph::device {

/// The start or the end of a collective.
struct Mark {
  unsigned long long number;  // from 1; written last
  long long tag;
  long long nanoseconds;
};

inline constexpr int mark_capacity = 8192;

/// Host memory in which the device says where it is.
struct MarkRing {
  unsigned long long marks_read;
  Mark marks[mark_capacity];
};

inline constexpr int most_gated_communicators = 16;

struct AbortFlags {
  const volatile int* flags[most_gated_communicators];
  int count;
};

#ifdef __CUDACC_RTC__

__device__ inline long long global_time() {
  long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void stamp(long long* clock) {
  *clock = global_time();
}

__global__ void mark(volatile MarkRing* ring, unsigned long long* written, long long tag) {
  const long long time = global_time();
  const unsigned long long index = atomicAdd(written, 1ULL);
  // Reading the host's memory is slow, so one mark in many waits for room on behalf of the rest.
  constexpr int stretch = mark_capacity / 8;
  while (index % stretch == 0 && index + 2 * stretch > ring->marks_read + mark_capacity) {
    __nanosleep(1000);
  }
  volatile Mark& entry = ring->marks[index % mark_capacity];
  entry.tag = tag;
  entry.nanoseconds = time;
  __threadfence_system();
  entry.number = index + 1;
}

/// One thread decides for all of an update's blocks, since the host may abort while they run.
__global__ void gate(const __grid_constant__ AbortFlags aborted, Gates* gates) {
  const Gates before = *gates;
  bool refused = *aborted.flags[0] != 0;
  for (int i = 1; i < aborted.count; ++i) refused |= *aborted.flags[i] != 0;
  refused |= before.refused != 0;
  *gates = {before.passed + (refused ? 0 : 1), before.refused + (refused ? 1 : 0)};
}

/// Launched with all of a multiprocessor's shared memory, a block shares it with no other.
__global__ void occupy(long long nanoseconds) {
  for (const long long start = global_time(); global_time() - start < nanoseconds;) {
  }
}

#endif

}  // namespace stepgraph::device
