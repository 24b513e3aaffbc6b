// How the loops of a chain share a cluster of blocks, and its shared memory.
#pragma once

#include <vector>

#include "stepgraph/graphs/loops/matmul.h"

namespace stepgraph::loops {

/// What a loop takes from the one before it and leaves for the next.
struct Link {
  bool chained = false;
  std::optional<Held> taken;
  std::optional<Held> left;
  int readers = 0;  ///< the next loop's blocks
  int cluster = 1;
  /// The next loop's number, where that needs nothing else of other blocks than the rows that it
  /// takes. It then waits for those alone, and the cluster does not meet before it.
  std::optional<int> sends_to;
  /// Of a staged loop: the values that it takes from `results`, in place of running its matmuls.
  std::vector<int> handed_over;
  DType handed_as = DType::f32;
};

/// For loops that are no chain, the links are empty and a cluster is one block.
struct Layout {
  std::vector<Link> links;
  int cluster = 1;
  int64_t shared_bytes = 0;  ///< those that the launch asks for
  int64_t static_bytes = 0;  ///< at most this much more is declared, for sums of columns

  bool fits() const;
};

bool is_chain(const std::vector<Loop>& loops);

Layout lay_out(const std::vector<Loop>& loops);

}  // namespace stepgraph::loops
