// A loop may load what another stores in another order, or in equal pieces, as after a permute, a
// `chunk` or a `cat`. Counted anew, the two go through the same elements, and can merge.
#include <algorithm>

#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/loops/reindex.h"
#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph::fusion {
namespace {

constexpr int64_t most_pieces = 4;
constexpr int64_t shortest_run = 8;  // elements that stay side by side, so that vectors do
constexpr int64_t longest_row_held_twice = 1024;

struct Handover {
  View stored;
  View loaded;
};

std::vector<Handover> handovers(const Loop& earlier, const Loop& later) {
  std::vector<Handover> all;
  for (const Instruction& store : earlier.effects) {
    if (store.op != Op::store || distinct_elements(store.view) != earlier.elements) continue;
    for (const Instruction& load : later.values) {
      if (load.op == Op::load && load.type == store.type && may_overlap(store.view, load.view) &&
          distinct_elements(load.view) == later.elements)
        all.push_back({store.view, load.view});
    }
  }
  return all;
}

int64_t run_of(const std::optional<View>& counts) {
  return counts && counts->strides.back() == 1 ? counts->sizes.back() : 0;
}

// `whole` is one of the loop's views.
std::optional<Loop> in_pieces_like(const Loop& loop, const View& whole, const View& piece) {
  const int64_t pieces = whole.numel() / piece.numel();
  std::optional<View> counts = loops::counts_in(whole, piece);
  if (counts) counts = coalesced(permuted(*counts, memory_order(*counts)));
  const int64_t inner = run_of(counts);
  if (whole.numel() % piece.numel() != 0 || pieces > most_pieces || inner < shortest_run)
    return std::nullopt;
  const bool runs_out_of_registers =
      loop.reduces_rows() && (loop.has(Op::column_sum) ||
                              (inner >= loop.columns && loop.columns > longest_row_held_twice));
  return runs_out_of_registers ? std::nullopt : loops::unrolled(loop, pieces, inner);
}

// `own` is one of the loop's views.
std::optional<Loop> in_order_of(const Loop& loop, const View& own, const View& wanted,
                                int64_t run = shortest_run) {
  const std::optional<View> order = loops::counts_in(own, wanted);
  if (!order || run_of(order) < run) return std::nullopt;
  const std::optional<View> result = composed(*order, own);
  return result && coalesced(*result) == wanted ? loops::reordered(loop, *order) : std::nullopt;
}

// `later` has an element for each row of `earlier`.
std::optional<Loop> in_order_of_rows(const Loop& earlier, const Loop& later) {
  for (const Instruction& store : earlier.effects) {
    if (store.op != Op::store || distinct_elements(store.view) != later.elements) continue;
    const View rows = coalesced(split_at(store.view, earlier.columns)->rows);
    for (const Instruction& load : later.values) {
      if (load.op == Op::load && may_overlap(rows, load.view))
        return in_order_of(later, load.view, rows, 0);
    }
  }
  return std::nullopt;
}

// The less, the longer the runs in memory of what they move most of.
int64_t scatter_of(const std::pair<Loop, Loop>& both) {
  int64_t sum = 0;
  for (const Loop* loop : {&both.first, &both.second}) {
    loop->for_each_access([&](const Instruction& access) {
      sum += distinct_elements(access.view) * std::ssize(access.view.sizes);
    });
  }
  return sum;
}

// A kernel would give each short row a warp of its own.
Program unroll_short_rows(Program program) {
  constexpr int64_t most_columns = 8;
  constexpr size_t most_values = 128;
  constexpr int64_t fewest_rows = 16384;
  for (Node& node : program.nodes) {
    const std::optional<Loop> loop = loops::single_loop(node);
    if (!loop || !loop->reduces_rows() || loop->columns < 2 || loop->columns > most_columns ||
        loop->rows() < fewest_rows || loop->values.size() * loop->columns > most_values)
      continue;
    if (const std::optional<Loop> flat = loops::unrolled(*loop, loop->columns, 1))
      node = loops::make_call({*flat}, node);
  }
  return program;
}

const RegisterPass unroll_pass("unroll", unroll_short_rows);

}  // namespace

std::optional<std::pair<Loop, Loop>> lined_up(const Loop& earlier, const Loop& later) {
  const std::vector<Handover> all = handovers(earlier, later);
  if (all.empty()) {
    if (!earlier.reduces_rows() || later.elements != earlier.rows()) return std::nullopt;
    const std::optional<Loop> second = in_order_of_rows(earlier, later);
    return second ? std::optional(std::pair(earlier, *second)) : std::nullopt;
  }
  if (earlier.elements != later.elements) {
    const auto& [stored, loaded] = all[0];
    if (earlier.elements > later.elements) {
      const std::optional<Loop> first = in_pieces_like(earlier, stored, loaded);
      return first ? lined_up(*first, later) : std::nullopt;
    }
    const std::optional<Loop> second = in_pieces_like(later, loaded, stored);
    return second ? lined_up(earlier, *second) : std::nullopt;
  }
  std::vector<std::pair<Loop, Loop>> ways;
  for (const auto& [stored, loaded] : all) {
    if (stored == loaded) return std::pair(earlier, later);
    if (const auto second = in_order_of(later, loaded, stored)) ways.emplace_back(earlier, *second);
    if (const auto first = in_order_of(earlier, stored, loaded)) ways.emplace_back(*first, later);
  }
  if (ways.empty()) return std::nullopt;
  return *std::ranges::min_element(ways, {}, scatter_of);
}

}  // namespace stepgraph::fusion
