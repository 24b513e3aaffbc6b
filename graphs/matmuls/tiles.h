// Which tiles are worth timing.
#pragma once

#include <vector>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::matmuls {

/// What a launch adds to a chain of kernels, in the unit of `Tiled::microseconds`.
inline constexpr double launch_microseconds = 0.7;

struct Tiled {
  loops::Loop loop;
  double microseconds = 0;  ///< a rough estimate for a large GPU, without the launch
};

/// 0 leaves a size free.
struct Wanted {
  int rows = 0;
  int columns = 0;
  int warps = 0;
  double crowd = 1;  ///< the work of the whole kernel over that of this loop
};

/// The loop with each shape of tile that suits it, the likeliest to win first. None for a matmul
/// that is too large.
std::vector<Tiled> tilings(const loops::Loop& loop, const Wanted& wanted = {});

/// For a loop with any tile, or none.
double estimate(const loops::Loop& loop, double crowd = 1);

}  // namespace stepgraph::matmuls
