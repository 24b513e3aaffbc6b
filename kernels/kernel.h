#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <cuda_runtime_api.h>

#include "stepgraph/kernels/compiler.h"
#include "stepgraph/kernels/device/table.cuh"

namespace stepgraph {

struct Grid {
  int blocks = 1;
  int threads = device::block_threads;
  int shared_bytes = 0;
  /// It calls `await_earlier_kernels`, so it may start before they end.
  bool early = false;
  int cluster = 1;  ///< blocks that start together and reach each other's shared memory
};

/// Of the current GPU, as 90 for 9.0.
int compute_capability();

/// A kernel that stays loaded until the process ends.
class Kernel {
 public:
  /// Compiles it for the current device on first use. That may happen under capture.
  static Kernel load(const KernelSource& source);
  /// Compiles those that are new side by side.
  static void load_all(const std::vector<KernelSource>& sources);

  template <typename... Parameters>
  void launch(Grid grid, cudaStream_t stream, Parameters... parameters) const {
    std::array<void*, sizeof...(Parameters)> addresses{&parameters...};
    launch_with(grid, stream, addresses.data());
  }

  /// Takes the address of each parameter.
  void launch_with(Grid grid, cudaStream_t stream, void** parameters) const;
  /// The same as a node of a graph, with no edges yet.
  cudaGraphNode_t add_to(cudaGraph_t graph, Grid grid, void** parameters) const;

 private:
  Kernel(cudaKernel_t kernel, bool can_start_early)
      : kernel_(kernel), can_start_early_(can_start_early) {}

  cudaKernel_t kernel_;
  bool can_start_early_;
};

/// An item of a device::Table, and how many blocks it gets: one or more.
template <typename Item>
struct Portion {
  Item item;
  int blocks = 1;
};

/// The sizes that tables come in. The larger keeps a launch's parameters under CUDA's 32 KB.
inline constexpr int small_table = 64;
inline constexpr int large_table = 384;

/// Launches a kernel whose first parameter is a table, as often as the items need. The kernel
/// calls `await_earlier_kernels`.
template <typename Item, typename... Parameters>
void launch_table(const std::function<KernelSource(int capacity)>& source,
                  const std::vector<Portion<Item>>& shares, cudaStream_t stream,
                  Parameters... parameters) {
  std::span<const Portion<Item>> rest(shares);
  const auto launch = [&]<int capacity>(device::Table<Item, capacity> table) {
    int blocks = 0;
    for (const Portion<Item>& share : rest.first(std::min<size_t>(rest.size(), capacity))) {
      blocks += share.blocks;
      table.items[table.count] = share.item;
      table.ends[table.count++] = blocks;
    }
    Kernel::load(source(capacity))
        .launch({.blocks = blocks, .early = true}, stream, table, parameters...);
    rest = rest.subspan(table.count);
  };
  while (rest.size() > small_table) launch(device::Table<Item, large_table>{});
  if (!rest.empty()) launch(device::Table<Item, small_table>{});
}

}  // namespace stepgraph
