#pragma once

#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "stepgraph/graphs/loops/call.h"

namespace stepgraph::fusion {

using loops::Instruction;
using loops::Loop;
using loops::Op;

/// The calls that a pass looks back or ahead over, which keeps it linear.
inline constexpr int window = 256;

/// Memory that a call reads or writes. An Effect counts as a buffer with a negative number.
struct Touch {
  View view;
  bool writes = false;
  bool whole = false;  ///< it may be any of the buffer
};

/// Whether the two must keep their order.
inline bool conflict(const Touch& a, const Touch& b) {
  return (a.writes || b.writes) && a.view.buffer == b.view.buffer &&
         (a.whole || b.whole || may_overlap(a.view, b.view));
}

struct Entry {
  Node node;
  std::optional<Loop> loop;  ///< where the node is one loop, and no fence
  std::vector<Touch> touches;
  bool removed = false;
};

/// The touches of entries, which outlive it unchanged.
class TouchSet {
 public:
  void add(const Entry& entry);
  bool conflicts_with(const Entry& entry) const;

 private:
  std::unordered_multimap<int, const Touch*> by_buffer_;
};

/// A program while a pass edits it. Entries keep their numbers.
class Rewriter {
 public:
  explicit Rewriter(Program program);

  int size() const { return static_cast<int>(entries_.size()); }
  const Entry& operator[](int entry) const { return entries_[entry]; }
  /// The entries that touch a buffer.
  const std::set<int>& users(int buffer) const { return users_[buffer]; }
  /// Whether it is a temporary that is neither an output nor joined to others.
  bool is_private(int buffer) const { return private_[buffer]; }
  Buffer& buffer(int buffer) { return program_.buffers[buffer]; }
  const Buffer& buffer(int buffer) const { return program_.buffers[buffer]; }
  const std::vector<Buffer>& buffers() const { return program_.buffers; }

  bool reads(int entry, int buffer) const;
  bool writes(int entry, int buffer) const;
  /// The entries between two, both left out, that conflict with a touch.
  std::vector<int> conflicts(const Touch& touch, int after, int before) const;
  /// Those before `before`, from the last back to one that writes the same view, which the rest
  /// precede.
  std::vector<int> nearest_conflicts(const Touch& touch, int before) const;
  /// The last entry before `before` that conflicts with a touch, or -1.
  int last_conflict(const Touch& touch, int before) const;

  View add_temporary(DType dtype, const std::vector<int64_t>& sizes);
  /// Returns the new last entry. The order that `finish` gets has to put it in its place.
  int add(Node node);
  void replace(int entry, Node node);
  /// The entry keeps its origin, and stands for `other` too if there is one.
  void replace(int entry, const Loop& loop, const Node* other = nullptr);
  void remove(int entry);

  /// Drops the stores that nothing reads, and then the calls that write nothing else.
  Program finish() &&;
  Program finish(const std::vector<int>& order) &&;

 private:
  Program program_;
  std::vector<Entry> entries_;
  std::vector<std::set<int>> users_;
  std::vector<bool> private_;
};

/// Whether a custom topology could not tell them apart.
inline bool same_scope(const Node& a, const Node& b) {
  return a.scope == b.scope && a.backward == b.backward;
}

/// What a loop that only copies or converts reads and writes.
struct Copy {
  View from;
  View to;
};

std::optional<Copy> as_copy(const Entry& entry);

/// One sound loop for `earlier` and then `later`, which stand for two entries. It leaves out the
/// stores that no other entry reads.
std::optional<Loop> merged(const Rewriter& rewriter, int first, const Loop& earlier, int second,
                           const Loop& later);

/// The two with their elements counted so that `later` loads a view just as `earlier` stores it.
std::optional<std::pair<Loop, Loop>> lined_up(const Loop& earlier, const Loop& later);

/// Lets a loop write a result of at least this size over an input that nothing else reads.
Program write_in_place(Program program, int64_t least_bytes);

}  // namespace stepgraph::fusion
