#include "stepgraph/trainer/report/history.h"

#include <algorithm>
#include <cmath>

namespace stepgraph::report {
namespace {

constexpr size_t most_points = 1000;
constexpr double bin_width = 0.005;

}  // namespace

void Series::Point::take_in(const Point& later) {
  step = later.step;
  count += later.count;
  mean = std::lerp(mean, later.mean, static_cast<double>(later.count) / static_cast<double>(count));
  least = std::min(least, later.least);
  most = std::max(most, later.most);
}

void Series::add(int64_t step, double value) {
  const Point point{step, 1, value, value, value};
  if (!points_.empty() && points_.back().count < values_each_) {
    points_.back().take_in(point);
    return;
  }
  if (points_.size() == most_points) {
    for (size_t i = 0; i < most_points / 2; ++i) {
      points_[i] = points_[2 * i];
      points_[i].take_in(points_[2 * i + 1]);
    }
    points_.resize(most_points / 2);
    values_each_ *= 2;
  }
  points_.push_back(point);
}

void add_to_history(const Scalars& scalars, History& history) {
  for (const auto& [name, value] : scalars.values) {
    if (std::isfinite(value)) history[std::string(name)].add(scalars.step, value);
  }
}

void Histogram::add(double value) {
  if (!(value > 0)) return;
  ++bins_[std::llround(std::log(value) / bin_width)];
  ++count_;
}

double Histogram::quantile(double share) const {
  int64_t seen = 0;
  for (const auto& [bin, count] : bins_) {
    seen += count;
    if (static_cast<double>(seen) >= share * static_cast<double>(count_)) {
      return std::exp(static_cast<double>(bin) * bin_width);
    }
  }
  return 0;
}

}  // namespace stepgraph::report
