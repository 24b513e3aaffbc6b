#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "stepgraph/graphs/fusion/rewriter.h"

namespace stepgraph::matmuls {

/// Moves temporaries into parts of larger ones. Nothing changes until `commit`.
class SideBySide {
 public:
  explicit SideBySide(fusion::Rewriter& rewriter) : rewriter_(rewriter) {}

  /// One view of all the parts, in their order along a dimension. Nothing unless they lie so
  /// already, or each is all of a temporary whose users take other strides.
  std::optional<View> join(const std::vector<View>& parts, size_t along);
  bool has_moved(int buffer) const { return moved_.contains(buffer); }
  /// Attention chooses where it writes, so its results get a copy. Returns whether any has.
  bool commit(std::vector<int>& order);

 private:
  bool move(const View& part, const View& place);

  fusion::Rewriter& rewriter_;
  std::set<int> moved_;
  std::map<int, Node> edits_;
  std::vector<std::pair<int, Node>> copies_;  // each after an entry
};

}  // namespace stepgraph::matmuls
