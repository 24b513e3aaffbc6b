#include "stepgraph/graphs/program/views.h"

#include <algorithm>

namespace stepgraph {
namespace {

View without_dimensions(const View& view) {
  return {.buffer = view.buffer, .dtype = view.dtype, .offset = view.offset};
}

void add_dimension(View& view, int64_t size, int64_t stride) {
  view.sizes.push_back(size);
  view.strides.push_back(stride);
}

// The offsets that a view reaches within each period, unless they wrap round.
std::optional<std::pair<int64_t, int64_t>> range_within(const View& view, int64_t period) {
  const int64_t first = view.offset % period;
  int64_t last = first;
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    if (view.strides[i] % period != 0) last += (view.sizes[i] - 1) * view.strides[i];
  }
  return last < period ? std::optional(std::pair(first, last)) : std::nullopt;
}

}  // namespace

View contiguous_view(int buffer, DType dtype, const std::vector<int64_t>& sizes) {
  return {buffer, dtype, sizes, contiguous_strides(sizes)};
}

View coalesced(const View& view) {
  View result = without_dimensions(view);
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    if (view.sizes[i] == 1) continue;
    if (!result.sizes.empty() && result.strides.back() == view.sizes[i] * view.strides[i]) {
      result.sizes.back() *= view.sizes[i];
      result.strides.back() = view.strides[i];
    } else {
      add_dimension(result, view.sizes[i], view.strides[i]);
    }
  }
  if (result.sizes.empty()) add_dimension(result, 1, 1);
  return result;
}

View permuted(const View& view, const std::vector<int>& order) {
  View result = without_dimensions(view);
  for (const int dimension : order) {
    add_dimension(result, view.sizes[dimension], view.strides[dimension]);
  }
  return result;
}

View narrowed(View view, size_t dimension, int64_t start, int64_t size) {
  view.offset += start * view.strides[dimension];
  view.sizes[dimension] = size;
  return view;
}

std::optional<View> expanded(const View& view, const std::vector<int64_t>& sizes) {
  if (view.sizes.size() > sizes.size()) return std::nullopt;
  const size_t missing = sizes.size() - view.sizes.size();
  View result = without_dimensions(view);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const bool repeats = i < missing || view.sizes[i - missing] == 1;
    if (!repeats && view.sizes[i - missing] != sizes[i]) return std::nullopt;
    add_dimension(result, sizes[i], repeats ? 0 : view.strides[i - missing]);
  }
  return result;
}

std::vector<int> memory_order(const View& view) {
  std::vector<int> order = index_range(0, std::ssize(view.sizes));
  // Dimensions that do not move through memory keep their places.
  std::vector<int> places = order;
  std::erase_if(places, [&](int i) { return view.sizes[i] == 1 || view.strides[i] == 0; });
  std::vector<int> sorted = places;
  std::ranges::stable_sort(sorted, std::greater(), [&](int i) { return view.strides[i]; });
  for (size_t i = 0; i < places.size(); ++i) order[places[i]] = sorted[i];
  return order;
}

bool is_plain(const View& view) {
  return view.offset == 0 && coalesced(view).strides == std::vector<int64_t>{1};
}

bool is_matrix(const View& view) {
  const size_t columns = view.sizes.size() - 1;
  const auto runs_along = [&](size_t inner, size_t outer) {
    return view.strides[inner] == 1 && view.strides[outer] >= view.sizes[inner];
  };
  return view.sizes.size() >= 2 &&
         (runs_along(columns, columns - 1) || runs_along(columns - 1, columns));
}

bool is_aligned_matrix(const View& view) {
  const auto aligned = [&](int64_t elements) { return elements * size_of(view.dtype) % 16 == 0; };
  return is_matrix(view) && aligned(view.offset) &&
         std::ranges::all_of(view.strides,
                             [&](int64_t step) { return step == 1 || aligned(step); });
}

int64_t distinct_elements(const View& view) {
  int64_t count = 1;
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    if (view.strides[i] != 0 || view.sizes[i] == 0) count *= view.sizes[i];
  }
  return count;
}

bool may_overlap(const View& a, const View& b) {
  if (a.buffer != b.buffer || a.extent() <= b.offset * size_of(b.dtype) ||
      b.extent() <= a.offset * size_of(a.dtype)) {
    return false;
  }
  if (size_of(a.dtype) != size_of(b.dtype)) return true;
  const auto separates = [&](int64_t period) {
    if (period <= 1) return false;
    const auto first = range_within(a, period);
    const auto second = range_within(b, period);
    return first && second && (first->second < second->first || second->second < first->first);
  };
  return std::ranges::none_of(a.strides, separates);
}

std::optional<View> composed(const View& view, const View& layout) {
  const std::vector<int64_t> units = contiguous_strides(layout.sizes);
  std::vector<int64_t> furthest(units.size());  // the largest index along each of layout's axes
  View result = without_dimensions(layout);
  for (size_t axis = 0; axis < units.size(); ++axis) {
    furthest[axis] = view.offset / units[axis] % layout.sizes[axis];
    result.offset += furthest[axis] * layout.strides[axis];
  }
  for (size_t i = view.sizes.size(); i-- > 0;) {
    int64_t size = view.sizes[i];
    int64_t stride = size == 1 ? 0 : view.strides[i];
    if (stride == 0) add_dimension(result, size, 0);
    while (stride != 0 && size > 1) {
      const auto axis = static_cast<size_t>(
          std::ranges::find_if(units, [&](int64_t unit) { return unit <= stride; }) -
          units.begin());
      const int64_t step = stride / units[axis];
      const bool fits = furthest[axis] + (size - 1) * step < layout.sizes[axis];
      const int64_t taken = fits ? size : layout.sizes[axis] / step;
      if (stride % units[axis] != 0 || taken < 2 || size % taken != 0) return std::nullopt;
      furthest[axis] += (taken - 1) * step;
      if (furthest[axis] >= layout.sizes[axis]) return std::nullopt;
      add_dimension(result, taken, step * layout.strides[axis]);
      size /= taken;
      stride *= taken;
    }
  }
  std::ranges::reverse(result.sizes);
  std::ranges::reverse(result.strides);
  return result;
}

std::optional<RowsAndColumns> split_at(const View& view, int64_t columns) {
  RowsAndColumns split{coalesced(view), without_dimensions(view)};
  auto& [rows, inner] = split;
  for (int64_t left = columns; left > 1;) {
    if (rows.sizes.empty()) return std::nullopt;
    const int64_t taken = std::min(left, rows.sizes.back());
    if (left % taken != 0 || rows.sizes.back() % taken != 0) return std::nullopt;
    inner.sizes.insert(inner.sizes.begin(), taken);
    inner.strides.insert(inner.strides.begin(), rows.strides.back());
    left /= taken;
    rows.sizes.back() /= taken;
    rows.strides.back() *= taken;
    if (rows.sizes.back() > 1) continue;
    rows.sizes.pop_back();
    rows.strides.pop_back();
  }
  for (View* part : {&rows, &inner}) {
    if (part->numel() == 1) *part = *expanded(without_dimensions(view), {1});
  }
  inner.offset = 0;
  return split;
}

}  // namespace stepgraph
