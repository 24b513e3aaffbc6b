// An optimizer such as Muon makes the same small matmuls for each weight of one shape. Their
// operands are stacked, so that each is one batched matmul:
//
//   a1 b1, a2 b2, a3 b3  ->  stack(a1, a2, a3) stack(b1, b2, b3)
//
// Only temporaries move, so stacking costs no copy.
#include <algorithm>
#include <ranges>

#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using own_calls::Matmul;
using own_calls::view_at;

constexpr size_t fewest_stacked = 3;
constexpr int64_t largest_stacked = 1 << 24;  // elements. Larger matmuls fill a GPU alone.
constexpr std::string_view addmm = "aten::addmm";

// The three matrices among its arguments, and then its result if it has one.
std::vector<View> matrices_of(const Node& node) {
  std::vector<View> all{view_at(node, 0), view_at(node, 1), view_at(node, 2)};
  if (node.op == addmm) all.push_back(*node.results[0]);
  return all;
}

bool is_stackable(const Node& node) {
  return !node.fence && (node.op == addmm || (node.op == Matmul::op && Matmul::is_bare(node))) &&
         std::ranges::all_of(matrices_of(node), [](const View& view) {
           return view.sizes.size() == 2 && is_aligned_matrix(view) &&
                  view.numel() <= largest_stacked;
         });
}

// Those after backward, by how many of them have to run first. Calls of one level are independent.
std::map<int, std::vector<int>> by_level(const Program& program) {
  const auto last = std::ranges::find_if(std::views::reverse(program.nodes), &Node::backward);
  const std::vector<std::vector<int>> before = dependencies(program);
  std::vector<int> done(before.size());
  std::map<int, std::vector<int>> levels;
  for (const int node : index_range(last.base() - program.nodes.begin(), std::ssize(done))) {
    for (const int earlier : before[node]) done[node] = std::max(done[node], done[earlier]);
    if (is_stackable(program.nodes[node])) levels[done[node]++].push_back(node);
  }
  return levels;
}

class Stacker {
 public:
  explicit Stacker(Program program)
      : rewriter_(std::move(program)), order_(index_range(0, rewriter_.size())) {}

  Program run(const std::map<int, std::vector<int>>& levels) && {
    for (const auto& [level, entries] : levels) {
      std::map<std::string, std::vector<int>> families;
      for (const int entry : entries) families[kind_of(rewriter_[entry].node)].push_back(entry);
      for (const auto& [kind, family] : families) {
        if (family.size() >= fewest_stacked) stack(family);
      }
    }
    return std::move(rewriter_).finish(order_);
  }

 private:
  struct Place {
    int stack = 0;
    int64_t start = 0;  // in bytes

    bool operator==(const Place&) const = default;
  };

  std::string kind_of(const Node& node) const {
    Node bare{.op = node.op, .arguments = node.arguments, .math = node.math};
    change_each_view(bare.arguments, [&](View& view) {
      view.buffer = stacks_.contains(view.buffer) ? view.buffer + 1 : 0;
      view.offset = 0;
    });
    return to_text(bare);
  }

  // A call that returns a new tensor chooses its place, unless it is one of the `family`.
  bool can_move(const View& view, const std::vector<int>& family) const {
    return rewriter_.is_private(view.buffer) && view.offset == 0 && view.bytes() % 16 == 0 &&
           view.bytes() == rewriter_.buffer(view.buffer).bytes &&
           std::ranges::all_of(rewriter_.users(view.buffer), [&](int user) {
             const Node& node = rewriter_[user].node;
             return node.op == loops::loops_op || node.op == Matmul::op ||
                    (node.op == addmm && (node.results[0]->buffer != view.buffer ||
                                          std::ranges::count(family, user) > 0));
           });
  }

  // One operand of the whole family. Notes in `moves` where its buffers have to go.
  std::optional<View> stacked(std::vector<View> parts, const std::vector<int>& family,
                              std::map<int, Place>& moves) {
    if (!stacks_.contains(parts[0].buffer)) {
      const auto known = moves.find(parts[0].buffer);
      const auto has_place = [&](const View& part) { return moves.contains(part.buffer); };
      if (known != moves.end() && !std::ranges::all_of(parts, has_place)) return std::nullopt;
      const int stack =
          known != moves.end()
              ? known->second.stack
              : rewriter_.add_temporary(parts[0].dtype, {std::ssize(parts), parts[0].numel()})
                    .buffer;
      for (Place place{stack}; View& part : parts) {
        if (!can_move(part, family) || moves.try_emplace(part.buffer, place).first->second != place)
          return std::nullopt;
        move(part, place);
        place.start += part.bytes();
      }
    }
    View whole = parts[0];
    const int64_t step = parts[1].offset - whole.offset;
    for (int64_t i = 0; i < std::ssize(parts); ++i) {
      if (step < whole.numel() || parts[i].offset != whole.offset + i * step) return std::nullopt;
    }
    whole.sizes.insert(whole.sizes.begin(), std::ssize(parts));
    whole.strides.insert(whole.strides.begin(), step);
    return whole;
  }

  static void move(View& view, const Place& place) {
    view.buffer = place.stack;
    view.offset += place.start / size_of(view.dtype);
  }

  void stack(const std::vector<int>& family) {
    Node call = rewriter_[family[0]].node;
    std::map<int, Place> moves;
    for (size_t i = 0; i < (call.op == addmm ? 4 : 3); ++i) {
      const auto part = [&](int entry) { return matrices_of(rewriter_[entry].node)[i]; };
      const std::optional<View> whole = stacked(mapped(family, part), family, moves);
      if (!whole) return;
      if (i < 3) call.arguments[i] = {*whole};
      if (i == 3) call.results[0] = whole;
    }
    if (call.op == addmm) call.op = "aten::baddbmm";
    if (!put_in(rewriter_, order_, {family, std::move(call)})) return;
    for (const auto& [buffer, place] : moves) {
      stacks_.insert(place.stack);
      for (const int user : std::set(rewriter_.users(buffer))) {
        Node node = rewriter_[user].node;
        change_each_view(node.arguments, [&, buffer = buffer, place = place](View& view) {
          if (view.buffer == buffer) move(view, place);
        });
        rewriter_.replace(user, std::move(node));
      }
    }
  }

  Rewriter rewriter_;
  std::vector<int> order_;
  std::set<int> stacks_;
};

Program stack_matmuls(Program program, const PassOptions& options) {
  if (options.keep_scopes) return program;
  const std::map<int, std::vector<int>> levels = by_level(program);
  if (levels.empty()) return program;
  return Stacker(std::move(program)).run(levels);
}

const RegisterPass stack_matmuls_pass("stack-matmuls", stack_matmuls);

}  // namespace
}  // namespace stepgraph
