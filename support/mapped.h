#pragma once

#include <functional>
#include <ranges>
#include <vector>

namespace stepgraph {

/// What `make`, a function or a member, gives for each item.
template <std::ranges::input_range Items, typename Make>
auto mapped(Items&& items, const Make& make) {
  using Result = std::invoke_result_t<const Make&, std::ranges::range_reference_t<Items>>;
  std::vector<std::remove_cvref_t<Result>> all;
  if constexpr (std::ranges::sized_range<Items>) all.reserve(std::ranges::size(items));
  for (auto&& item : items) all.push_back(std::invoke(make, std::forward<decltype(item)>(item)));
  return all;
}

}  // namespace stepgraph
