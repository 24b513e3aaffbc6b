#include "stepgraph/graphs/loops/chain.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>

#include "stepgraph/graphs/loops/tiling.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::loops {
namespace {

constexpr int64_t most_static_bytes = 40 << 10;  // CUDA's 48 KB, less room for sums of rows

int blocks_across(const Loop& loop) {
  return static_cast<int>(ceil_div(loop.columns, loop.tile.columns));
}

// The two rows that a quarter of a warp loads then lie in different banks.
int64_t held_row_bytes(const Loop& reader) {
  const View& left = reader.left().view;
  return ceil_div(left.sizes.back() * size_of(left.dtype), 64) * 64 + 512 / reader.tile.rows;
}

// Whether `later`, whose left factor is held, has to wait for what `earlier` does in other blocks.
bool needs_other_blocks(const Loop& later, const Loop& earlier) {
  const bool are_alike =
      later.columns == earlier.columns && later.tile.columns == earlier.tile.columns;
  bool needs = false;
  earlier.for_each_access([&](const Instruction& one) {
    later.for_each_access([&](const Instruction& other) {
      const bool is_held = &other == &later.left() && &other != &later.right();
      const bool is_own = are_alike && is_element_access(one.op) && is_element_access(other.op) &&
                          one.view == other.view && distinct_elements(one.view) == later.elements;
      needs = needs || ((is_effect(one.op) || is_effect(other.op)) && !is_held && !is_own &&
                        may_overlap(one.view, other.view));
    });
  });
  return needs;
}

void choose_senders(const std::vector<Loop>& loops, std::vector<Link>& links) {
  for (int reader = 1, met = 0; reader < std::ssize(loops); ++reader) {
    const Loop& writer = loops[reader - 1];
    const auto is_needed = [&](const Loop& each) {
      return needs_other_blocks(loops[reader], each);
    };
    if (links[reader].taken &&
        std::gcd<int64_t>(writer.columns, tile(writer).width) *
                size_of(loops[reader].left().type) >=
            4 &&
        std::none_of(loops.begin() + met, loops.begin() + reader, is_needed)) {
      links[reader - 1].sends_to = reader;
    } else {
      met = reader;
    }
  }
}

}  // namespace

bool Layout::fits() const {
  return static_bytes <= most_static_bytes && shared_bytes + static_bytes <= most_shared_bytes;
}

bool is_chain(const std::vector<Loop>& loops) {
  return std::ranges::any_of(loops, &Loop::follows);
}

Layout lay_out(const std::vector<Loop>& loops) {
  Layout layout{.links = std::vector<Link>(loops.size())};
  std::set<std::tuple<int, int, DType>> summed;
  for (const Loop& loop : loops) {
    layout.shared_bytes = std::max(layout.shared_bytes, sum_bytes(loop));
    for (const Instruction& effect : loop.effects) {
      if (effect.op == Op::column_sum)
        summed.emplace(loop.tile.rows, loop.tile.columns, effect.type);
    }
  }
  for (const auto& [rows, columns, type] : summed)
    layout.static_bytes += size_of(type) * rows * columns;
  if (!is_chain(loops)) return layout;

  int64_t held_bytes = 0;
  for (size_t i = 0; i < loops.size(); ++i) {
    layout.cluster =
        std::max<int>(layout.cluster, std::bit_ceil<unsigned>(blocks_across(loops[i])));
    if (!loops[i].has(Op::hold)) continue;
    held_bytes = std::max(held_bytes, loops[i].tile.rows * held_row_bytes(loops.at(i + 1)));
  }
  // Two places in turn, since one block may write the next rows while another reads the last.
  for (size_t i = 0; i < loops.size(); ++i) {
    Link& link = layout.links[i];
    link.chained = true;
    link.cluster = layout.cluster;
    if (!loops[i].has(Op::hold)) continue;
    const Loop& reader = loops[i + 1];
    link.readers = blocks_across(reader);
    link.left = layout.links[i + 1].taken =
        Held{layout.shared_bytes + static_cast<int64_t>(i % 2) * held_bytes,
             held_row_bytes(reader) / size_of(reader.left().type)};
  }
  layout.shared_bytes += 2 * held_bytes;
  if (layout.cluster > 1) choose_senders(loops, layout.links);
  return layout;
}

}  // namespace stepgraph::loops
