// The threads of an emulated block, for the emulator and for the kernels that it compiles.
#pragma once

namespace stepgraph::test::emulated {

/// What a thread sees of the GPU. One thread runs at a time, and this is that one's.
struct Machine {
  unsigned block = 0;
  unsigned thread = 0;
  unsigned threads = 0;
  /// Returns once `count` threads have come to this barrier.
  void (*meet)(unsigned barrier, unsigned count) = nullptr;
  const char* failed_assertion = nullptr;
};

/// A block has 16 barriers, and one for each warp follows them.
inline constexpr unsigned first_warp_barrier = 16;

/// Runs `body` as each thread of each block. A thread runs until it has to wait, and `reversed`
/// turns their order round, so that a missing barrier shows. Throws Error if threads wait for ever.
void run_grid(Machine& machine, unsigned blocks, bool reversed, void (*body)(const void*),
              const void* argument);

}  // namespace stepgraph::test::emulated
