// Calls that fill, copy, join and look up.
#include <cmath>

#include "stepgraph/graphs/lower/rules.h"

namespace stepgraph::lower {
namespace {

void fill(Site& site, const View& tensor, double number) {
  need(loops::is_floating(tensor.dtype) || std::isfinite(number));
  if (tensor.dtype == DType::boolean) number = number != 0 ? 1 : 0;
  if (!loops::is_floating(tensor.dtype)) number = std::trunc(number) + 0.0;  // never -0
  Builder builder(tensor);
  builder.store(tensor, builder.constant(number, loops::widened(tensor.dtype)));
  site.emit(builder);
}

void copy(Site& site, const View& to, const View& from) {
  Builder builder(to);
  builder.store(to, builder.load(from));
  site.emit(builder);
}

Rule filled_with(double number) {
  return [=](Site& site) { fill(site, site.result(), number); };
}

Rule filled_from(size_t argument) {
  return [=](Site& site) { fill(site, site.result(), site.number(argument)); };
}

Rule copied_from(size_t argument) {
  return [=](Site& site) { copy(site, site.result(), site.tensor(argument)); };
}

Rule joined(bool stacks) {
  return [=](Site& site) {
    const View& result = site.result();
    const size_t along = dimension(site.integer(1), result.sizes.size());
    int64_t start = 0;
    for (View part : site.tensors(0)) {
      if (part.numel() == 0) continue;
      if (stacks) part = unsqueezed(part, along);
      copy(site, narrowed(result, along, start, part.sizes[along]), part);
      start += part.sizes[along];
    }
  };
}

// The gradient of a slice is zeros round it.
void surround(Site& site, const View& gradient, int64_t start) {
  const View& result = site.result();
  const size_t along = dimension(site.integer(2), result.sizes.size());
  if (start < 0) start = std::max<int64_t>(start + result.sizes[along], 0);
  const int64_t end = start + gradient.sizes[along];
  need(end <= result.sizes[along]);
  if (start > 0) fill(site, narrowed(result, along, 0, start), 0);
  if (end < result.sizes[along])
    fill(site, narrowed(result, along, end, result.sizes[along] - end), 0);
  copy(site, narrowed(result, along, start, end - start), gradient);
}

std::vector<bool> last_of(const View& tensor) {
  std::vector<bool> marked(tensor.sizes.size());
  marked.back() = true;
  return marked;
}

void embedding(Site& site) {
  const View& indices = site.tensor(1);
  Builder builder(site.result(), last_of(site.result()));
  const Value row = builder.load(unsqueezed(indices, indices.sizes.size()));
  builder.store(site.result(), builder.gather(site.tensor(0), row));
  site.emit(builder);
}

// Atomic additions need no sort. In 16 bits they would round at each, where ATen rounds once.
void embedding_backward(Site& site) {
  const View& gradient = site.tensor(0);
  const View& table = site.result();
  const View rows = unsqueezed(site.tensor(1), site.tensor(1).sizes.size());
  need(!site.node().math.deterministic && !site.flag(4) &&
       table.dtype == loops::widened(table.dtype) && gradient.sizes.size() == rows.sizes.size());
  fill(site, table, 0);
  Builder builder(gradient, last_of(gradient));
  const Value row = builder.load(rows);
  builder.scatter_add(table, row, builder.load(gradient),
                      apply(Op::ne, {row, row.like(site.number(3))}));
  site.emit(builder);
}

}  // namespace

Rules movement_rules() {
  return {
      {"zero", filled_with(0)},
      {"zeros", filled_with(0)},
      {"zeros_like", filled_with(0)},
      {"new_zeros", filled_with(0)},
      {"ones", filled_with(1)},
      {"ones_like", filled_with(1)},
      {"new_ones", filled_with(1)},
      {"scalar_tensor", filled_from(0)},
      {"fill.Scalar", filled_from(1)},
      {"full", filled_from(1)},
      {"full_like", filled_from(1)},
      {"new_full", filled_from(2)},
      {"_to_copy", copied_from(0)},
      {"clone", copied_from(0)},
      {"copy", copied_from(1)},
      {"cat", joined(false)},
      {"stack", joined(true)},
      {"slice_backward",
       [](Site& site) {
         need(site.integer(5) == 1);
         surround(site, site.tensor(0), site.integer(3));
       }},
      {"select_backward",
       [](Site& site) {
         const size_t along = dimension(site.integer(2), site.result().sizes.size());
         surround(site, unsqueezed(site.tensor(0), along), site.integer(3));
       }},
      {"embedding", embedding},
      {"embedding_dense_backward", embedding_backward},
  };
}

}  // namespace stepgraph::lower
