#include <algorithm>
#include <set>
#include <tuple>

#include "stepgraph/collectives/operations/shard.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using own_calls::AllReduce;
using own_calls::ClipFactor;
using own_calls::list_at;
using own_calls::Scale;
using own_calls::Update;

using Span = std::tuple<int, int64_t, int64_t>;  // the buffer, the first byte, and the end

Span span_of(const View& view) {
  return {view.buffer, view.offset * size_of(view.dtype), view.extent()};
}

bool is_dense(const View& view) {
  return view.extent() - view.offset * size_of(view.dtype) == view.bytes();
}

// One all-reduce, and what the calls after it do with its tensors.
class Reduced {
 public:
  Reduced(const Node& node, RankInGroup place) : node_(node), place_(place) {
    for (const Argument& tensor : list_at(node, AllReduce::tensors)) {
      const View& view = *tensor.get<View>();
      wholes_.insert(span_of(view));
      if (!is_split(view)) continue;
      split_buffers_.insert(view.buffer);
      all_dense_ = all_dense_ && is_dense(view);
      for (const View& piece : pieces_of(view)) pieces_.insert(span_of(piece));
    }
  }

  // Whether the calls from `first` on need no more than this rank's shards.
  bool only_shards_matter(const Program& program, size_t first) const {
    const auto is_temporary = [&](int buffer) { return program.is_temporary(buffer); };
    const auto is_seen = [&](const View& output) { return split_buffers_.contains(output.buffer); };
    if (split_buffers_.empty() || !all_dense_ || std::ranges::any_of(program.outputs, is_seen) ||
        !std::ranges::all_of(split_buffers_, is_temporary)) {
      return false;
    }
    bool updated = false;
    for (size_t index = first; index < program.nodes.size(); ++index) {
      const Node& node = program.nodes[index];
      if (!touches(node)) continue;
      if (!can_take_shards(node)) return false;
      updated = updated || node.op == Update::op;
    }
    return updated;
  }

  // Appends to the program what does `node`'s work on this rank's shards.
  void append(Node node, Program& program) const {
    if (touches(node) && node.op == Scale::op) {
      node.arguments[Scale::tensors] = {shards_of(list_at(node, Scale::tensors), true)};
    } else if (touches(node) && node.op == ClipFactor::op) {
      node.arguments[ClipFactor::gradients] = {Argument::List{{append_norm(node, program)}}};
    }
    program.nodes.push_back(std::move(node));
  }

 private:
  Shard shard_of(const View& view) const {
    return Shard::of(view.numel(), place_.rank, place_.ranks);
  }
  bool is_split(const View& view) const { return shard_of(view).count > 0; }
  bool is_whole(const View& view) const {
    return is_dense(view) && wholes_.contains(span_of(view));
  }

  // This rank's part, then the tail if there is one.
  std::vector<View> pieces_of(const View& view) const {
    const auto run = [&](int64_t first, int64_t count) {
      return View{view.buffer, view.dtype, {count}, {1}, view.offset + first, view.written};
    };
    const Shard shard = shard_of(view);
    std::vector<View> pieces{run(shard.first, shard.count)};
    if (shard.tail_count > 0) pieces.push_back(run(shard.tail_first, shard.tail_count));
    return pieces;
  }

  bool touches(const Node& node) const {
    return std::ranges::any_of(accesses(node), [&](const Access& access) {
      return split_buffers_.contains(access.buffer);
    });
  }

  bool can_take_shards(const Node& node) const {
    const bool updates = node.op == Update::op;
    if (!updates && node.op != Scale::op && node.op != ClipFactor::op) return false;
    bool can = true;
    for_each_view(node.arguments, [&](const View& view) {
      if (!split_buffers_.contains(view.buffer) || view.numel() == 0) return;
      const bool is_piece = is_dense(view) && pieces_.contains(span_of(view));
      can = can && (is_piece ? updates : is_whole(view) && !(updates && is_split(view)));
    });
    // The ranks add up their shares of the norm, which is right only for what they all reduced.
    return can &&
           (node.op != ClipFactor::op ||
            std::ranges::all_of(list_at(node, ClipFactor::gradients), [&](const Argument& a) {
              return wholes_.contains(span_of(*a.get<View>()));
            }));
  }

  // `with_shared`: also what every rank has, which is the tails and the small tensors.
  Argument::List shards_of(const Argument::List& tensors, bool with_shared) const {
    Argument::List shards;
    for (const Argument& tensor : tensors) {
      const View& view = *tensor.get<View>();
      if (!is_whole(view) || !is_split(view)) {
        if (with_shared) shards.push_back(tensor);
        continue;
      }
      for (View& piece : pieces_of(view)) {
        shards.push_back({std::move(piece)});
        if (!with_shared) break;
      }
    }
    return shards;
  }

  View append_norm(const Node& clip, Program& program) const {
    const View norm = program.add_temporary(DType::f64, {});
    View written = norm;
    written.written = true;
    const auto add = [&](Node node) {
      node.math = clip.math;
      node.scope = clip.scope;
      program.nodes.push_back(std::move(node));
    };
    add({.op = std::string(own_calls::sum_squares_op),
         .arguments = {{shards_of(list_at(clip, ClipFactor::gradients), place_.rank == 0)}},
         .results = {norm}});
    add({.op = std::string(AllReduce::op),
         .arguments = {{Argument::List{{written}}},
                       {"sum"},
                       node_.arguments[AllReduce::communicator],
                       {false},
                       {false},
                       {},
                       node_.arguments[AllReduce::timeout]},
         .effect = Effect::collective});
    add({.op = "aten::sqrt_", .arguments = {{written}}, .results = {std::nullopt}});
    return norm;
  }

  Node node_;
  RankInGroup place_;
  std::set<Span> wholes_;
  std::set<Span> pieces_;
  std::set<int> split_buffers_;
  bool all_dense_ = true;
};

// Turns an all-reduce into a reduce-scatter where only a sharded update, and its clipping, see the
// result.
Program shard_reductions(Program program, const PassOptions& options) {
  for (size_t index = 0; index < program.nodes.size(); ++index) {
    const Node& node = program.nodes[index];
    if (node.op != AllReduce::op || *node.arguments[AllReduce::joined].get<bool>()) continue;
    const auto place =
        options.sharded.find(*node.arguments[AllReduce::communicator].get<int64_t>());
    if (place == options.sharded.end()) continue;
    const Reduced reduced(node, place->second);
    if (!reduced.only_shards_matter(program, index + 1)) continue;

    program.nodes[index].op = AllReduce::sharded_op;
    const auto rest = program.nodes.begin() + static_cast<ptrdiff_t>(index) + 1;
    std::vector<Node> later(std::make_move_iterator(rest),
                            std::make_move_iterator(program.nodes.end()));
    program.nodes.resize(index + 1);
    for (Node& each : later) reduced.append(std::move(each), program);
  }
  return program;
}

const RegisterPass shard_reductions_pass("shard-reductions", shard_reductions);

}  // namespace
}  // namespace stepgraph
