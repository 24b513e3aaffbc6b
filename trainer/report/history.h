// What a run has measured, in memory that does not grow with its length.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace stepgraph::report {

/// Numbers of one step.
struct Scalars {
  int64_t step = 0;
  double time = 0;  ///< seconds since 1970
  std::vector<std::pair<std::string_view, double>> values;
};

/// A curve. Once it has too many points, each stands for a run of values.
class Series {
 public:
  struct Point {
    int64_t step = 0;  ///< the last
    int64_t count = 0;
    double mean = 0;
    double least = 0;
    double most = 0;

    void take_in(const Point& later);
  };

  void add(int64_t step, double value);
  const std::vector<Point>& points() const { return points_; }

 private:
  std::vector<Point> points_;
  int64_t values_each_ = 1;
};

using History = std::map<std::string, Series>;

/// Leaves out values that are not finite.
void add_to_history(const Scalars& scalars, History& history);

/// Counts positive values in bins that are 0.5% wide.
class Histogram {
 public:
  void add(double value);
  int64_t count() const { return count_; }
  /// The least value that this share of all are no larger than. 0 if there are none.
  double quantile(double share) const;

 private:
  std::map<int64_t, int64_t> bins_;
  int64_t count_ = 0;
};

}  // namespace stepgraph::report
