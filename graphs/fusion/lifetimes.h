// A program as far as memory goes, so that the effect of computing values again is quick to try.
#pragma once

#include <optional>
#include <vector>

#include "stepgraph/graphs/program/program.h"

namespace stepgraph::fusion {

class Lifetimes {
 public:
  /// A call with only its temporaries.
  struct Call {
    int node = 0;
    bool is_repeat = false;
    std::vector<std::pair<int, int>>
        buffers;  ///< the node's own, each with the one that it uses here
  };

  /// The program's calls in order, with the repeats among them.
  struct Trial {
    std::vector<Call> calls;
    std::vector<int> originals;  ///< for each buffer, and for the repeats' after those
    std::vector<int64_t> live;   ///< bytes, during each call
    double repeated_microseconds = 0;

    int64_t peak() const;
    /// How far the program's own calls are past a limit, in all.
    double excess(int64_t limit) const;
  };

  /// `repeats` has each node as it would run again, or nothing where it cannot.
  Lifetimes(const Program& program, const std::vector<std::optional<Node>>& repeats);

  /// The temporaries that wait from before this node to after it, and that could be made again.
  std::vector<int> waiting_at(int turn) const;

  /// The same, but what passes any of `count` narrow places before `turn` is kept. That ends the
  /// chains of values that are made again for each other.
  Lifetimes with_checkpoints(int count, int turn) const;

  /// With those that are `dropped` made again at their first use after `turn`, and with them what
  /// they need that is gone by then. Nothing if a value that this needs has changed meanwhile.
  std::optional<Trial> with(const std::vector<bool>& dropped, int turn) const;

 private:
  // The calls that write some temporaries together, which run again as one.
  struct Group {
    std::vector<int> nodes;
    std::vector<int> buffers;
    bool can_repeat = true;
  };
  class Repeater;

  const Program& program_;
  std::vector<std::vector<Access>> accesses_;         // by node
  std::vector<std::vector<Access>> repeat_accesses_;  // likewise
  std::vector<double> microseconds_;
  std::vector<std::vector<int>> writers_;  // by buffer
  std::vector<std::vector<int>> users_;
  std::vector<bool> is_pinned_;  // as an output, in a join, or at a checkpoint
  std::vector<int> group_of_;
  std::vector<Group> groups_;
};

}  // namespace stepgraph::fusion
