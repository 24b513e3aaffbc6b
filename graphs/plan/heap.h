#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "stepgraph/graphs/plan/progress.h"

namespace stepgraph {

/// Everything that the plan places starts at a multiple of this, as torch's own blocks do.
inline constexpr int64_t memory_alignment = 512;

constexpr int64_t aligned(int64_t bytes) {
  return (bytes + memory_alignment - 1) / memory_alignment * memory_alignment;
}

/// An allocator run at compile time, whose free ranges remember the nodes that used them last.
/// It fills the segments that earlier variants left, and then grows one more.
class Heap {
 public:
  struct Block {
    int segment = 0;
    int64_t offset = 0;
    int64_t bytes = 0;
    Progress last_uses;  ///< its next user has to wait for these
  };

  /// Within `budget` for the new segment, the heap grows sooner than make anyone wait.
  Heap(const std::vector<int64_t>& segments, int64_t budget, Progress origin);

  /// A block for a node that starts at `now`. `tidy` merges the free neighbours that `now` has
  /// passed, which keeps searches short.
  Block take(int64_t bytes, const Progress& now, bool tidy);
  void give_back(const Block& block);

  int64_t new_segment_bytes() const { return top_; }

 private:
  using Address = std::pair<int, int64_t>;

  static bool adjacent(const Block& left, const Block& right);
  void merge_passed(const Progress& now);
  std::optional<Address> best_fit(int64_t bytes, const Progress& now) const;
  std::optional<Address> oldest_fit(int64_t bytes) const;
  int64_t start_of_free_top(const Progress* now) const;
  Block carve(Address address, int64_t bytes);

  std::map<Address, Block> free_;
  int new_segment_;
  int64_t top_ = 0;
  int64_t budget_;
  Progress origin_;
};

}  // namespace stepgraph
