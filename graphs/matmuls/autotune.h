// A pass lists other ways to do some of a program's calls, and the fastest takes their place.
// tiles.cpp estimates which tiles are worth timing.
#pragma once

#include <functional>
#include <vector>

#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/program/target.h"

namespace stepgraph::matmuls {

using fusion::Rewriter;
using fusion::window;
using loops::Instruction;
using loops::Loop;
using loops::Op;

/// What a launch adds to a chain of kernels, in the unit of `Tiled::microseconds`.
inline constexpr double launch_microseconds = 0.7;

struct Tiled {
  Loop loop;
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
std::vector<Tiled> tilings(const Loop& loop, const Wanted& wanted = {});

inline bool can_stage_on(const Target& target) {
  return target.capability == 90;
}

/// Whether its matmul has the work to be worth staging.
bool is_large(const Loop& loop);

/// The same as `tilings` with the first few tiles of a staged loop. None for a matmul that is too
/// small, or that cannot be.
std::vector<Tiled> staged_tilings(const Loop& loop, size_t most = 1);

/// Whether a staged loop has a tile for most multiprocessors without splitting its depth. With an
/// epilogue it is then likely to win.
bool fills_gpu(const Loop& loop);

/// For a loop with any tile, or none.
double estimate(const Loop& loop, double crowd = 1);

/// A call that makes an operand for a candidate.
struct Preparation {
  Node call;
  int after = -1;  ///< the entry that it follows. Without one it comes just before the candidate.
};

/// One call in place of some entries.
struct Candidate {
  std::vector<int> entries;
  Node call;
  std::vector<Preparation> preparations;     ///< timed with it
  std::function<void(Rewriter&)> follow_up;  ///< changes other calls to suit it
  double estimate = 0;                       ///< if that is close enough to spare a hopeless timing
  double saving = 0;                         ///< an estimate of what other calls gain
};

struct Choice {
  std::vector<int> entries;           ///< all that any candidate stands for
  std::vector<Candidate> candidates;  ///< the likeliest first
  bool likely = true;                 ///< whether the first wins where nothing is timed
  bool optional = true;               ///< whether the entries may stay as they are
  bool timed = true;
  /// How much slower than the entries a winner may be, since it can still join a chain or a group.
  double allowance = 1.04;
};

/// It stands for all of the entries, and comes from where the first did.
Candidate make_candidate(const Rewriter& rewriter, std::vector<int> entries,
                         const std::vector<Loop>& loops);

/// Moves the calls that have to follow it behind it in `order`. Returns false, and changes nothing,
/// if some other call has to run between its entries.
bool put_in(Rewriter& rewriter, std::vector<int>& order, const Candidate& winner);

/// A winner stays out if some other call has to run between its entries.
Program settle(Rewriter rewriter, std::vector<Choice> choices, const Target& target);

/// Whether one call can stand for the entries: no other has to run between them.
bool can_join(const Rewriter& rewriter, const std::vector<int>& entries);

/// Whether `user` is a loop that could follow the matmul at `entry` in one kernel, if they merge.
bool may_be_epilogue(const Rewriter& rewriter, int entry, int user, bool keep_scopes);

/// Whether its indices are in range on scratch memory, whose integers are 0.
bool can_time(const Loop& loop);

/// Estimates of when each node can end, given those that it needs.
std::vector<double> earliest_ends(const Program& program,
                                  const std::vector<std::vector<int>>& before);

}  // namespace stepgraph::matmuls
