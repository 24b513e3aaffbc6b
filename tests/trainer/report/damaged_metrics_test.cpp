#include <gtest/gtest.h>

#include "stepgraph/trainer/report/metrics.h"

namespace stepgraph::report {
namespace {

TEST(DamagedMetrics, PassOverAStepThatNoRunHas) {
  for (const std::string step : {"-1", "18446744073709551615"}) {
    const std::string text = R"({"loss":1,"step":)" + step + "}\n{\"loss\":2,\"step\":3}\n";
    History history;
    EXPECT_EQ(read_metrics(text, 3, history), text.size());
    EXPECT_EQ(history.at("loss").points().size(), 1) << step;
  }
}

}  // namespace
}  // namespace stepgraph::report
