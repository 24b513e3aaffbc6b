#include "stepgraph/trainer/data/dataset.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <fmt/format.h>

#include "stepgraph/support/cuda.h"
#include "stepgraph/support/error.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/support/testing.h"
#include "stepgraph/trainer/data/feed.h"

namespace stepgraph {
namespace {

using test::throws;
using testing::ElementsAre;
using Kind = RandomField::Kind;

// Row i holds i, -i and the label i.
std::shared_ptr<Dataset> counting(int rows, double validation = 0,
                                  TargetKind kind = TargetKind::classes,
                                  std::optional<DataSpec::HeldOut> split = {}) {
  std::string text = "a,b,label\n";
  for (int i = 0; i < rows; ++i) text += fmt::format("{0},-{0},{0}\n", i);
  const test::TemporaryFolder folder;
  return load_dataset({.validation = validation,
                       .files = {folder.write("rows.csv", text)},
                       .target = {"label"},
                       .split = split},
                      kind, 0, 1);
}

std::shared_ptr<Dataset> two_texts(const std::string& first, const std::string& second,
                                   double validation) {
  const test::TemporaryFolder folder;
  return load_dataset({.format = DataSpec::Format::text,
                       .validation = validation,
                       .files = {folder.write("a.txt", first), folder.write("b.txt", second)},
                       .context = 3},
                      TargetKind::classes, 0, 1);
}

DataSpec random_spec(int64_t batch) {
  return {.format = DataSpec::Format::random,
          .batch = batch,
          .target = {"y"},
          .fields = {{"x", {5}}, {"y", {}, Kind::integers, 7}, {"mask", {2, 3}, Kind::binary}}};
}

std::vector<int64_t> values(const at::Tensor& tensor) {
  const at::Tensor host = tensor.to(at::kCPU, at::kLong).contiguous();
  return {host.data_ptr<int64_t>(), host.data_ptr<int64_t>() + host.numel()};
}

std::string bytes(const at::Tensor& tensor) {
  const std::vector<int64_t> codes = values(tensor);
  return {codes.begin(), codes.end()};
}

TEST(Dataset, DescribesACsvAndHoldsOutItsEnd) {
  const auto data = counting(10, 0.25, TargetKind::classes, DataSpec::HeldOut::tail);
  EXPECT_EQ(data->layout().inputs.at(0).name, "input");
  EXPECT_THAT(data->layout().inputs.at(0).shape, ElementsAre(2));
  EXPECT_THAT(data->layout().target->shape, ElementsAre());
  EXPECT_EQ(data->layout().target->classes, 10);
  EXPECT_EQ(data->rows(Split::train), 7);
  Feed feed(data, {.split = Split::validation, .batch = 2});
  EXPECT_THAT(values(feed.next().tensors[1]), ElementsAre(7, 8));
  EXPECT_THAT(values(feed.next().tensors[1]), ElementsAre(9));
  EXPECT_EQ(counting(10, 0.9)->rows(Split::train), 1);
  EXPECT_THAT(counting(2, 0, TargetKind::numbers)->layout().target->shape, ElementsAre(1));
}

TEST(Dataset, NamesTheFirstLabelOutOfRange) {
  counting(5)->check_labels(5);
  EXPECT_THAT([] { counting(5)->check_labels(3); },
              throws<InputError>("rows.csv:5: column \"label\"", "label 3", "5 outputs"));
  EXPECT_THAT([] { two_texts("ab\ncd\n", "e\n\u00e9", 0)->check_labels(128); },
              throws<InputError>("b.txt:2", "byte 195"));
  EXPECT_THAT([] { load_dataset(random_spec(4), TargetKind::classes, 0, 1)->check_labels(6); },
              throws<InputError>("7 outputs"));
}

TEST(Dataset, RefusesTooLittleOrTooMuch) {
  EXPECT_THAT([] { counting(1, 0.5); }, throws<InputError>("0 for training"));
  EXPECT_THAT([] { two_texts("abcde", "fghij", 0.3); }, throws<InputError>("3 for validation"));
  EXPECT_THAT([] { Feed(counting(4), {.split = Split::validation, .batch = 2}); },
              throws<InputError>("data.validation"));
  EXPECT_THAT([] { load_dataset(random_spec(int64_t{1} << 40), TargetKind::classes, 0, 1); },
              throws<InputError>("limit of 4.0 GiB"));
}

TEST(Dataset, DrawsTheSameRandomRowsForAnyRankCount) {
  const at::Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  const auto draw = [](int batch, int ranks, uint64_t seed) {
    return load_dataset(random_spec(batch), TargetKind::classes, seed, ranks)->stored(Split::train);
  };
  const std::vector<at::Tensor> one = draw(200, 1, 3);
  const std::vector<at::Tensor> four = draw(50, 4, 3);
  for (size_t i = 0; i < 3; ++i) EXPECT_TRUE(one.at(i).equal(four.at(i)));
  EXPECT_FALSE(one[0].equal(draw(200, 1, 4)[0]));
  EXPECT_NEAR(one[0].std().item<double>(), 1, 0.1);
  EXPECT_THAT(one[1].sizes().vec(), ElementsAre(200, 2, 3));
  EXPECT_TRUE(one[1].equal(one[1].gt(0).to(at::kFloat)));
  EXPECT_EQ(one[2].scalar_type(), at::kLong);
  EXPECT_EQ(one[2].max().item<int64_t>(), 6);
  EXPECT_TRUE(state.equal(at::detail::getDefaultCPUGenerator().get_state()));
}

TEST(Feed, GoesOnFromAPositionOrTheLastStepBeforeIt) {
  for (const auto place : {DataSpec::Place::device, DataSpec::Place::host}) {
    const FeedOptions options{.batch = 4, .seed = 5, .keep_on = place};
    for (const auto& data : {counting(23), two_texts("the quick brown ", "fox jumps over", 0)}) {
      Feed unbroken(data, options);
      Feed resumed(data, options);
      for (int i = 0; i < 20; ++i) {
        resumed.seek(unbroken.position());
        EXPECT_EQ(values(resumed.next().tensors[1]), values(unbroken.next().tensors[1]));
      }
    }
  }
  Feed wider(counting(23), {.batch = 3, .accumulate = 2});
  wider.seek({7, 16});
  EXPECT_EQ(wider.position(), (DataPosition{7, 12}));
}

TEST(RowOrder, ShufflesTooManyRowsToListAndTakesEachOnce) {
  constexpr int64_t rows = (1 << 24) + 3;
  RowOrder order({.rows = rows}, 1 << 20, true, 1);
  const std::vector<int64_t> first = RowOrder(order).next();
  EXPECT_NEAR(std::ranges::count_if(first, [](int64_t row) { return row < rows / 2; }), 1 << 19,
              3000);
  std::vector<char> seen(rows);
  for (int64_t i = 0; i < order.batches_per_pass(); ++i) {
    for (const int64_t row : order.next()) seen[row] = 1;
  }
  EXPECT_EQ(std::memchr(seen.data(), 0, rows), nullptr);
  EXPECT_NE(order.next(), first);
}

DEVICE_SUITE(Feeding);

TEST_P(Feeding, HeldBatchesKeepTheRowsThatWereDrawn) {
  Feed feed(counting(23), {.batch = 4, .seed = 5, .device = device()});
  const std::vector<Batch> examples = feed.examples();
  ASSERT_EQ(examples.size(), 2);
  EXPECT_THAT(examples[0].tensors[0].sizes().vec(), ElementsAre(4, 2));
  EXPECT_EQ(examples[1].total_rows, 3);
  EXPECT_EQ(feed.batches_per_pass(), 6);

  std::vector<Batch> held(200);
  for (Batch& batch : held) batch = feed.next();
  RowOrder order({.rows = 23}, 4, true, 5);
  for (const Batch& batch : held) {
    const std::vector<int64_t>& rows = order.next();
    ASSERT_EQ(values(batch.tensors[0].select(1, 0)), rows);
    ASSERT_EQ(values(batch.tensors[1]), rows);
    ASSERT_TRUE(batch.tensors[0].is_contiguous());
    ASSERT_EQ(batch.tensors[0].device(), device());
  }
}

TEST_P(Feeding, ScatteredRowsComeInTheFilesOrderFromEitherPlace) {
  const auto data = counting(23, 0.3);
  for (const Split split : {Split::train, Split::validation}) {
    std::vector<int64_t> expected(data->rows(split));
    for (int64_t i = 0; i < std::ssize(expected); ++i) expected[i] = data->selection(split)[i];
    EXPECT_EQ(values(data->stored(split, device())[1]), expected);
    for (const auto place : {DataSpec::Place::device, DataSpec::Place::host}) {
      Feed feed(
          data,
          {.split = split, .batch = 2, .shuffle = false, .device = device(), .keep_on = place});
      EXPECT_EQ(feed.streams(), place == DataSpec::Place::host);
      std::vector<at::Tensor> labels(feed.batches_per_pass());
      for (at::Tensor& batch : labels) batch = feed.next().tensors[1];
      EXPECT_EQ(values(at::cat(labels)), expected);
    }
  }
}

TEST_P(Feeding, RanksShareOutWhatOneRankWouldDraw) {
  for (const auto& data : {counting(13), counting(2), two_texts("abcdefgh", "ijklmnop", 0)}) {
    Feed whole(data, {.batch = 6, .device = device()});
    std::vector<std::unique_ptr<Feed>> feeds(3);
    for (int rank = 0; rank < 3; ++rank) {
      feeds[rank] = std::make_unique<Feed>(
          data, FeedOptions{.batch = 2, .rank = rank, .ranks = 3, .device = device()});
    }
    for (int step = 0; step < 70; ++step) {
      const Batch expected = whole.next();
      std::vector<at::Tensor> parts;
      for (const auto& feed : feeds) {
        const Batch batch = feed->next();
        ASSERT_EQ(batch.total_rows, expected.rows);
        ASSERT_EQ(batch.tensors[1].size(0), batch.rows > 0 ? batch.rows : 1);
        parts.push_back(batch.tensors[1].narrow(0, 0, batch.rows));
      }
      ASSERT_TRUE(at::cat(parts).equal(expected.tensors[1]));
    }
  }
}

TEST_P(Feeding, ASingleBatchIsPreparedOnce) {
  Feed feed(counting(3), {.batch = 8, .device = device()});
  const at::Tensor labels = feed.next().tensors[1];
  EXPECT_THAT(values(labels), ElementsAre(0, 1, 2));
  EXPECT_EQ(labels.device(), device());
  EXPECT_TRUE(feed.next().tensors[1].is_same(labels));
  EXPECT_EQ(feed.examples().size(), 1);
}

TEST_P(Feeding, TextGivesWindowsAndTheirNextBytes) {
  const auto data = two_texts("abcdefghijk", "lmnopqrstuv", 0.5);
  Feed held_out(data, {.split = Split::validation, .batch = 2, .device = device()});
  const Batch first = held_out.next();
  EXPECT_EQ(bytes(first.tensors[0]), "lmnopq");
  EXPECT_EQ(bytes(first.tensors[1]), "mnopqr");
  EXPECT_EQ(bytes(held_out.next().tensors[1]), "stu");

  Feed training(data, {.batch = 100, .device = device()});
  const Batch batch = training.next();
  EXPECT_THAT(batch.tensors[0].sizes().vec(), ElementsAre(100, 3));
  EXPECT_TRUE(batch.tensors[1].is_contiguous());
  EXPECT_TRUE(batch.tensors[1].equal(batch.tensors[0] + 1));
  EXPECT_EQ(batch.tensors[0].min().item<int64_t>(), 'a');
  EXPECT_EQ(batch.tensors[1].max().item<int64_t>(), 'k');
}

// Holds a stream up until it is destroyed, or for five seconds.
class Stall {
 public:
  explicit Stall(cudaStream_t stream) : stream_(stream) {
    const auto wait = [](void* self) {
      auto& stall = *static_cast<Stall*>(self);
      stall.released_.wait_for(std::chrono::seconds(5));
      stall.over_ = true;
    };
    check_cuda(cudaLaunchHostFunc(stream, wait, this), "stalling a stream");
  }
  ~Stall() {
    release_.set_value();
    cudaStreamSynchronize(stream_);
  }

  bool over() const { return over_; }

 private:
  cudaStream_t stream_;
  std::promise<void> release_;
  std::future<void> released_ = release_.get_future();
  std::atomic<bool> over_ = false;
};

TEST(FeedOnGpu, NeverWaitsForItsStreamAndFollowsTheCallerToAnother) {
  REQUIRE_GPU();
  const c10::cuda::CUDAStreamGuard first(c10::cuda::getStreamFromPool());
  Feed feed(counting(1000), {.batch = 1, .shuffle = false, .device = at::kCUDA});
  const Stall stall(first.current_stream());
  for (int i = 0; i < 200; ++i) feed.next();
  EXPECT_FALSE(stall.over());

  const c10::cuda::CUDAStreamGuard second(c10::cuda::getStreamFromPool());
  EXPECT_THAT(values(feed.next().tensors[1]), ElementsAre(200));
}

}  // namespace
}  // namespace stepgraph
