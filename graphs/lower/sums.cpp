// A sum goes through memory in its order. Where one block cannot take all of a total's terms, a
// first loop leaves partial sums, and a second adds them.
#include <algorithm>

#include "stepgraph/graphs/lower/rules.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph::lower {
namespace {

constexpr int64_t most_partial_rows = 256;  // two blocks for each multiprocessor of a large GPU
constexpr int64_t fewest_rows_each = 8;
constexpr int64_t most_rows_directly = 256;
constexpr int64_t longest_row = int64_t{1} << 16;
constexpr int64_t enough_rows = 256;
constexpr int64_t piece = 4096;

// The sizes in the order of memory, where they read: summed, kept, summed.
struct Pattern {
  int64_t outer = 1;
  int64_t kept = 1;
  int64_t inner = 1;
};

std::optional<Pattern> pattern_of(const View& tensor, const std::vector<bool>& marked) {
  Pattern pattern;
  for (const int i : memory_order(tensor)) {
    if (tensor.sizes[i] == 1) continue;
    if (!marked[i] && pattern.inner > 1) return std::nullopt;
    (!marked[i]         ? pattern.kept
     : pattern.kept > 1 ? pattern.inner
                        : pattern.outer) *= tensor.sizes[i];
  }
  if (pattern.kept == 1) std::swap(pattern.outer, pattern.inner);
  return pattern;
}

int64_t piece_of(int64_t length) {
  int64_t divisor = std::min(length, piece);
  while (length % divisor != 0) --divisor;
  return divisor;
}

// Each of `partials` is kept × `count`, in some shape.
void add_partials(Site& site, View tensor, const std::vector<bool>& marked, int64_t count,
                  const std::vector<View>& partials, const Totals& finish) {
  std::vector<int> order = memory_order(tensor);
  for (const int i : std::ranges::stable_partition(order, [&](int d) { return !marked[d]; })) {
    tensor.sizes[i] = 1;
  }
  tensor.sizes[order.back()] = count;
  Builder& builder = site.add_loop(tensor.sizes, order, count);
  const auto total = [&](const View& partial) { return row_sum(builder.load_in_order(partial)); };
  finish(builder, mapped(partials, total));
}

std::vector<View> sum_columns(Site& site, const View& tensor, int64_t kept, int64_t count,
                              const Terms& terms) {
  Builder& builder = site.add_loop(tensor.sizes, memory_order(tensor), kept);
  std::vector<View> partials;
  for (const Value term : terms(builder)) {
    const View partial = site.temporary(loops::widened(term.type()), {count, kept});
    builder.sum_columns(partial, term);
    partials.push_back(permuted(partial, {1, 0}));
  }
  return partials;
}

std::vector<View> sum_pieces(Site& site, const View& tensor, const Pattern& pattern, int64_t length,
                             const Terms& terms) {
  Builder& builder = site.add_loop(tensor.sizes, memory_order(tensor), length);
  std::vector<View> partials;
  for (const Value term : terms(builder)) {
    const View partial = site.temporary(loops::widened(term.type()),
                                        {pattern.outer, pattern.kept, pattern.inner / length});
    View along_rows = unsqueezed(partial, 3);
    along_rows.sizes[3] = length;
    builder.store_in_order(along_rows, row_sum(term));
    partials.push_back(permuted(partial, {1, 0, 2}));
  }
  return partials;
}

}  // namespace

bool suits_whole_rows(const loops::Loop& loop) {
  return loop.columns <= longest_row || loop.elements / loop.columns >= enough_rows;
}

void sum_over(Site& site, const View& tensor, const std::vector<bool>& marked, const Terms& terms,
              const Totals& finish) {
  need(tensor.numel() > 0);
  if (const std::optional<Pattern> pattern = pattern_of(tensor, marked)) {
    const auto [outer, kept, inner] = *pattern;
    if (inner == 1 && outer > most_rows_directly) {
      const int64_t count = std::min(most_partial_rows, outer / fewest_rows_each);
      add_partials(site, tensor, marked, count, sum_columns(site, tensor, kept, count, terms),
                   finish);
      return;
    }
    if (inner > 1 && kept < enough_rows && outer * inner > longest_row / (outer > 1 ? 8 : 1)) {
      const int64_t length = piece_of(inner);
      need(length == inner || length >= piece / 64);
      add_partials(site, tensor, marked, outer * inner / length,
                   sum_pieces(site, tensor, *pattern, length, terms), finish);
      return;
    }
  }
  Builder& builder = site.add_loop(tensor, marked);
  need(suits_whole_rows(builder.loop()));
  std::vector<Value> totals = terms(builder);
  for (Value& total : totals) total = row_sum(total);
  finish(builder, totals);
}

}  // namespace stepgraph::lower
