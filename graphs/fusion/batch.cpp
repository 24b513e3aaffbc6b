#include <algorithm>
#include <bit>
#include <map>

#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/loops/kernel.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/collectives.h"

namespace stepgraph {
namespace {

using namespace fusion;

// The first batch of a kind is small, since its results are needed first.
constexpr int64_t first_batch_bytes = int64_t{8} << 20;
constexpr int64_t most_batch_bytes = int64_t{32} << 20;

struct Batch {
  std::vector<int> members;
  std::set<int> written;
  int64_t bytes = 0;  // of those buffers, whose lives now start together
  int64_t most_bytes = first_batch_bytes;
  size_t operands = 0;
};

class Batcher {
 public:
  Batcher(Program program, bool keep_scopes)
      : rewriter_(std::move(program)),
        keep_scopes_(keep_scopes),
        leader_(index_range(0, rewriter_.size())) {}

  Program run() && {
    for (int entry = 0; entry < rewriter_.size(); ++entry) {
      const std::optional<Loop>& loop = rewriter_[entry].loop;
      // What fills the next gather's tensors would start their lives early.
      if (rewriter_[entry].node.fence || is_gather(rewriter_[entry].node)) open_.clear();
      if (loop && loop->tile.rows == 0 && !loop->reduces_rows() && !loop->has(Op::column_sum))
        add(entry);
    }
    std::vector<int> order = index_range(0, rewriter_.size());
    for (const Batch& batch : batches_) {
      if (batch.members.size() > 1) form(batch, order);
    }
    return std::move(rewriter_).finish(order);
  }

 private:
  // Loops that wait for the same calls do not wait for each other, and lose nothing by starting
  // together.
  struct Kind {
    std::vector<std::tuple<Op, DType, std::vector<int>, uint64_t>> instructions;
    std::pair<bool, std::string> scope;
    std::set<int> waits;

    auto operator<=>(const Kind&) const = default;
  };

  Kind kind_of(int entry) const {
    const Entry& own = rewriter_[entry];
    Kind kind;
    for (const auto* list : {&own.loop->values, &own.loop->effects}) {
      for (const Instruction& one : *list) {
        kind.instructions.emplace_back(one.op, one.type, one.arguments,
                                       std::bit_cast<uint64_t>(one.number));
      }
    }
    if (keep_scopes_) kind.scope = {own.node.backward, own.node.scope};
    for (const Touch& touch : own.touches) {
      for (const int earlier : rewriter_.nearest_conflicts(touch, entry))
        kind.waits.insert(leader_[earlier]);
    }
    return kind;
  }

  int64_t new_bytes(const Batch& batch, int entry) const {
    int64_t bytes = 0;
    for (const Touch& touch : rewriter_[entry].touches) {
      if (touch.writes && !batch.written.contains(touch.view.buffer)) {
        bytes += rewriter_.buffer(touch.view.buffer).bytes;
      }
    }
    return bytes;
  }

  void add(int entry) {
    const auto [open, is_new] = open_.try_emplace(kind_of(entry), batches_.size());
    const std::vector<Touch>& touches = rewriter_[entry].touches;
    if (is_new) batches_.emplace_back();
    const Batch& last = batches_[open->second];
    const int64_t more = new_bytes(last, entry);
    if (!is_new && ((more > 0 && last.bytes + more > last.most_bytes) ||
                    last.operands + touches.size() > loops::most_operands)) {
      open->second = batches_.size();
      batches_.push_back({.most_bytes = std::min(2 * last.most_bytes, most_batch_bytes)});
    }
    Batch& batch = batches_[open->second];
    batch.bytes += new_bytes(batch, entry);
    batch.operands += touches.size();
    for (const Touch& touch : touches) {
      if (touch.writes) batch.written.insert(touch.view.buffer);
    }
    batch.members.push_back(entry);
    leader_[entry] = batch.members[0];
  }

  void form(const Batch& batch, std::vector<int>& order) {
    const int leader = batch.members[0];
    Node origin = rewriter_[leader].node;
    std::vector<Loop> all;
    for (const int member : batch.members) {
      all.push_back(*rewriter_[member].loop);
      origin.take_in(rewriter_[member].node);
      rewriter_.remove(member);
    }
    rewriter_.replace(leader, loops::make_call(all, origin));
    overtake(leader, batch, order);
  }

  // The schedule orders all users of a buffer. A batch that could start at once should not wait for
  // a call that fills another part of its buffer, late.
  void overtake(int leader, const Batch& batch, std::vector<int>& order) const {
    const auto own = std::ranges::find(order, leader);
    auto target = own;
    for (auto place = own; place != order.begin();) {
      const Entry& earlier = rewriter_[*--place];
      if (earlier.node.fence) break;
      bool must_wait = false;
      bool shares = false;
      for (const Touch& other : earlier.touches) {
        shares = shares || batch.written.contains(other.view.buffer);
        for (const Touch& touch : rewriter_[leader].touches) must_wait |= conflict(touch, other);
      }
      if (must_wait) break;
      if (shares) target = place;
    }
    std::rotate(target, own, own + 1);
  }

  Rewriter rewriter_;
  bool keep_scopes_;
  std::vector<int> leader_;
  std::vector<Batch> batches_;
  std::map<Kind, size_t> open_;
};

// Launches small loops of one kind that wait for the same calls together.
Program batch_loops(Program program, const PassOptions& options) {
  return Batcher(std::move(program), options.keep_scopes).run();
}

const RegisterPass batch_pass("batch", batch_loops);

}  // namespace
}  // namespace stepgraph
