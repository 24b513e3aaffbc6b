#include "stepgraph/trainer/report/history.h"

#include "stepgraph/support/checksum.h"
#include "stepgraph/tests/support/testing.h"
#include "stepgraph/trainer/report/metrics.h"

namespace stepgraph::report {
namespace {

TEST(Series, StaysShortAndKeepsItsMeanAndItsSpike) {
  Series series;
  for (int step = 1; step <= 1'000'000; ++step) series.add(step, step == 777 ? 1e6 + 1 : 1);
  double sum = 0;
  for (const Series::Point& point : series.points())
    sum += point.mean * static_cast<double>(point.count);
  EXPECT_LE(series.points().size(), 1000);
  EXPECT_NEAR(sum, 2e6, 1e-3);
  EXPECT_EQ(series.points().front().most, 1e6 + 1);
  EXPECT_EQ(series.points().back().step, 1'000'000);
}

TEST(Histogram, GivesQuantilesWithinItsBins) {
  Histogram histogram;
  for (int value = 1; value <= 1000; ++value) histogram.add(value);
  EXPECT_NEAR(histogram.quantile(0.5), 500, 2);
  EXPECT_NEAR(histogram.quantile(0.99), 990, 4);
  EXPECT_NEAR(histogram.quantile(1), 1000, 4);
}

TEST(Metrics, AreKeptUpToAStepOrATornLine) {
  const std::string kept = "{\"step\":1,\"loss\":2}\nnonsense\n{\"step\":2,\"loss\":null}\n";
  for (const char* rest : {"{\"step\":3,\"loss\":1}\n", "{\"step\":2,\"lo"}) {
    History history;
    EXPECT_EQ(read_metrics(kept + rest, 2, history), kept.size());
    EXPECT_EQ(history.at("loss").points().size(), 1);
  }
}

TEST(Checksum, OfACachesKeyIsCrc64Xz) {
  EXPECT_EQ(crc64("123456789"), 0x995dc9bbdf1939faU);
}

TEST(Checksum, IsCrc32cInAnyPieces) {
  EXPECT_EQ(crc32c("123456789"), 0xe3069283);
  EXPECT_EQ(crc32c("456789", crc32c("123")), 0xe3069283);
}

}  // namespace
}  // namespace stepgraph::report
