// Calls that fill, copy, join and pad.
#include <cmath>
#include <utility>

#include "stepgraph/graphs/lower/rules.h"

namespace stepgraph::lower {
namespace {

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

// ATen lists what goes before and after each dimension, the last one first. Less than 0 cuts off.
void pad(Site& site) {
  const std::vector<int64_t> amounts = site.integers(1);
  View from = site.tensor(0);
  View inside = site.result();
  std::vector<View> borders;
  for (size_t i = 0; i < amounts.size(); ++i) {
    const size_t along = from.sizes.size() - 1 - i / 2;
    const int64_t amount = std::abs(amounts[i]);
    View& larger = amounts[i] > 0 ? inside : from;
    const int64_t rest = larger.sizes[along] - amount;
    need(rest > 0);
    if (amounts[i] > 0) borders.push_back(narrowed(larger, along, i % 2 == 0 ? 0 : rest, amount));
    larger = narrowed(larger, along, i % 2 == 0 ? amount : 0, rest);
  }
  if (!borders.empty())
    fill(site, borders.size() == 1 ? borders[0] : site.result(), site.number(2));
  copy(site, inside, from);
}

// Each dimension that moves cuts every piece in two.
void roll(Site& site) {
  const std::vector<int64_t> shifts = site.integers(1);
  const std::vector<int64_t> dimensions = site.integers(2);
  need(site.returns(0) && (dimensions.size() == 1 || dimensions.size() == 2));
  const size_t rank = site.result().sizes.size();
  need(dimensions.size() == 1 || dimension(dimensions[0], rank) != dimension(dimensions[1], rank));
  std::vector<std::pair<View, View>> pieces{{site.result(), site.tensor(0)}};
  for (size_t i = 0; i < dimensions.size(); ++i) {
    const size_t along = dimension(dimensions[i], rank);
    const int64_t size = site.result().sizes[along];
    const int64_t shift = (shifts[i] % size + size) % size;
    for (const auto& [to, from] : std::exchange(pieces, {})) {
      pieces.emplace_back(narrowed(to, along, shift, size - shift),
                          narrowed(from, along, 0, size - shift));
      if (shift > 0)
        pieces.emplace_back(narrowed(to, along, 0, shift),
                            narrowed(from, along, size - shift, shift));
    }
  }
  for (const auto& [to, from] : pieces) copy(site, to, from);
}

// Of whole numbers that the result's type holds, where all of ATen's kernels agree.
Rule counting(std::optional<size_t> start, std::optional<size_t> step) {
  return [=](Site& site) {
    const View& result = site.result();
    const double first = start ? site.number(*start) : 0;
    const double stride = step ? site.number(*step) : 1;
    const double reach = std::abs(first) + std::abs(stride) * static_cast<double>(result.numel());
    need(result.sizes.size() == 1 && first == std::floor(first) && stride == std::floor(stride) &&
         reach < 0x1p24 && size_of(result.dtype) >= 4);
    Builder& builder = site.add_loop(result, {true});
    builder.store(result, builder.column() * stride + first);
  };
}

const RegisterRules movement_table({
    {"arange", counting({}, {})},
    {"arange.start", counting(0, {})},
    {"arange.start_step", counting(0, 2)},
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
    {"constant_pad_nd", pad},
    {"roll", roll},
});

}  // namespace
}  // namespace stepgraph::lower
