#pragma once

#include <algorithm>
#include <vector>

namespace stepgraph {

/// Of one or more values. Of an even count it is the upper of the middle two.
inline double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace stepgraph
