#include <algorithm>
#include <csignal>
#include <string>
#include <vector>

#include "stepgraph/support/error.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/trainer/cli/command.h"
#include "stepgraph/tests/trainer/cli/data_sets.h"
#include "stepgraph/trainer/cli/common/progress.h"
#include "stepgraph/trainer/cli/common/request.h"

namespace stepgraph::cli {
namespace {

using nlohmann::json;
using test::throws;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Child = test::Command;

// 72 rows to train on, so that each pass ends in a short batch.
constexpr const char* small_step = R"(
data: {random: {x: [8], y: {classes: 3}}, target: y, batch: 16, rows: 90, validation: 0.2}
model: [linear: 16, tanh, linear: 3]
loss: cross_entropy
optimizer: {type: adamw, lr: 1e-2}
train: {steps: 20, log_every: 5, validate_every: 10}
)";

class SmallFile {
 public:
  std::string path() const { return path_; }

 private:
  test::TemporaryFolder folder_;
  std::string path_ = folder_.write("step.yaml", small_step);
};

std::string error_of(const json& answer) {
  return answer.at("error");
}

TEST(Request, TakesRepeatedFlagsOnEitherSideOfTheFile) {
  const Request request =
      parse_request({"bench", "--set", "a=[1, 2]", "f.yaml", "--set=b=2", "--only", "eager,serial",
                     "--no-pass", "buckets", "--ranks", "2"});
  EXPECT_EQ(request.command, Command::bench);
  EXPECT_EQ(request.file, "f.yaml");
  EXPECT_THAT(request.overrides, ElementsAre("a=[1, 2]", "b=2"));
  EXPECT_THAT(request.names, ElementsAre("eager", "serial"));
  EXPECT_THAT(request.disabled_passes, ElementsAre("buckets"));
  EXPECT_EQ(request.ranks, 2);
}

TEST(Request, GivesHelpAndTheVersion) {
  EXPECT_THAT(parse_request({"--help"}).help, HasSubstr("validate"));
  EXPECT_THAT(parse_request({"plan", "--help"}).help, HasSubstr("--dot"));
  EXPECT_EQ(parse_request({"--version"}).command, Command::version);
}

TEST(Request, WaitsTenMinutesForOtherRanks) {
  EXPECT_EQ(parse_request({"collectives"}).trials.timeout_s, 600);
}

TEST(Request, RefusesBadFlags) {
  const auto refused = [](const std::vector<std::string>& arguments, const char* part) {
    EXPECT_THAT([&] { parse_request(arguments); }, throws<InputError>(part));
  };
  refused({}, "stepgraph --help");
  refused({"trian", "f"}, "\"train\"?");
  refused({"train"}, "FILE");
  refused({"train", "f", "--step", "3"}, "stepgraph train --help");
  refused({"train", "f", "--steps", "-1"}, "--steps");
  refused({"train", "f", "--steps", "1e3"}, "whole number");
  refused({"verify", "f", "--steps", "0"}, "1 or more");
  refused({"train", "f", "--ranks", "0"}, "--ranks");
  refused({"train", "f", "--no-save", "--resume"}, "--no-save");
  refused({"train", "f", "--device", "tpu"}, "tpu");
  refused({"bench", "f", "--only", "paralel"}, "\"parallel\"?");
  refused({"plan", "f", "--dot", "--program"}, "--dot");
}

TEST(ProgressLine, DropsPartsToFitTheTerminal) {
  const Progress progress{50, 700, 0.25, 1e-3, 0.2, 12345};
  EXPECT_EQ(progress_line(progress),
            "step  50/700  loss 0.2500  lr 1.00e-03  200 ms/step  12.3k samples/s  2m10s left");
  EXPECT_EQ(progress_line(progress, 40), "step  50/700  loss 0.2500  2m10s left");
  for (size_t width = 1; width < 90; ++width)
    EXPECT_LE(progress_line(progress, width).size(), width);
}

DEVICE_SUITE(Train);

std::string device_flag(c10::Device device) {
  return device.is_cuda() ? "--device=cuda" : "--device=cpu";
}

TEST_P(Train, LearnsDigits) {
  REQUIRE_DATA("digits.csv");
  const json answer =
      Child({"train", "configs/digits.yaml", "--no-save", device_flag(device()), "--json"})
          .answer();
  EXPECT_EQ(answer.at("steps"), 700);
  EXPECT_GE(answer.at("validation_accuracy").get<double>(), 0.88);
  EXPECT_EQ(answer.at("device"), on_gpu() ? "cuda" : "cpu");
}

TEST(TrainOnGpu, LearnsShakespeare) {
  REQUIRE_GPU();
  REQUIRE_DATA("shakespeare.txt");
  const json answer = Child({"train", "configs/shakespeare.yaml", "--no-save", "--json"}).answer();
  EXPECT_EQ(answer.at("steps"), 2250);
  EXPECT_LE(answer.at("best_validation_loss").get<double>(), 1.49);
}

TEST(Samples, TheTrainingLoopFitsItsCurve) {
  Child sample({}, {}, "sample_training_loop");
  EXPECT_EQ(sample.code(), 0) << sample.out() << sample.err();
  EXPECT_THAT(sample.out(), testing::HasSubstr("step 500"));
}

TEST_P(Train, TwoRanksOnHalfTheBatchMatchOne) {
  const SmallFile file;
  Child one({"train", file.path(), "--no-save", device_flag(device()), "--json"});
  Child two({"train", file.path(), "--no-save", device_flag(device()), "--json", "--ranks=2",
             "--share-gpu", "--set=data.batch=8"});
  const json expected = one.answer();
  const json answer = two.answer();
  for (const char* key : {"loss", "validation_loss", "best_validation_loss"}) {
    EXPECT_NEAR(answer.at(key).get<double>(), expected.at(key).get<double>(), 1e-4) << key;
  }
  EXPECT_EQ(answer.at("ranks"), 2);
  EXPECT_EQ(expected.at("captures"), 2);
  EXPECT_GT(expected.at("step_us").get<double>(), 0);
  EXPECT_THAT(two.err(), AllOf(HasSubstr("step 15/20  loss"), HasSubstr("step 10/20  validation"),
                               Not(HasSubstr("\r"))));
  EXPECT_EQ(two.err().find("Done"), two.err().rfind("Done")) << "only rank 0 prints";
}

TEST_P(Train, ALossThatIsNotFiniteStopsAllRanks) {
  const SmallFile file;
  Child child({"train", file.path(), "--no-save", device_flag(device()), "--json", "--ranks=2",
               "--share-gpu", "--steps=100000", "--set=optimizer.lr=1e30",
               "--set=train.validate_every=0"});
  EXPECT_THAT(error_of(child.answer(1)), HasSubstr("Lower optimizer.lr"));
  EXPECT_THAT(child.err(), HasSubstr("error on rank 1: The loss is"));
}

TEST_P(Train, CtrlCStopsAllRanks) {
  const SmallFile file;
  Child child({"train", file.path(), "--no-save", device_flag(device()), "--json", "--ranks=2",
               "--share-gpu", "--steps=1000000000"});
  ASSERT_TRUE(child.says("  loss ")) << child.err();
  child.signal(SIGINT);
  EXPECT_EQ(child.code(std::chrono::seconds(5)), 130);
  EXPECT_EQ(error_of(child.answer(130)), "Interrupted.");
}

TEST_P(Train, RunsAStepWithoutALoss) {
  Child child(
      {"train", "configs/all-reduce.yaml", "--no-save", device_flag(device()), "--steps=3"});
  EXPECT_EQ(child.code(), 0) << child.err();
  EXPECT_THAT(child.out(), AllOf(HasSubstr("step 3/3"), Not(HasSubstr("loss"))));
}

TEST(CommandLine, SigtermStopsCompilingOnTheCpuThatItNames) {
  Child child({"plan", "configs/resnet18.yaml"}, {{"CUDA_VISIBLE_DEVICES", ""}});
  ASSERT_TRUE(child.says("runs on the CPU")) << child.err();
  child.signal(SIGTERM);
  EXPECT_EQ(child.code(std::chrono::seconds(5)), 130);
  EXPECT_EQ(child.out(), "");
}

TEST(CommandLine, ZeroStepsOnlyValidates) {
  const SmallFile file;
  const json answer =
      Child({"train", file.path(), "--no-save", "--device=cpu", "--steps=0", "--json"}).answer();
  EXPECT_TRUE(answer.at("loss").is_null());
  EXPECT_NEAR(answer.at("validation_loss").get<double>(), 1.1, 0.2);  // log 3
}

TEST(CommandLine, BadInputIsReportedOnceWithCode2) {
  const SmallFile file;
  Child narrow({"train", file.path(), "--no-save", "--ranks=2", "--share-gpu", "--json",
                "--set=model.2.linear=2"});
  Child flag({"train", "--json", "--fast", file.path()});
  Child device({"train", file.path(), "--no-save", "--device=cuda"},
               {{"CUDA_VISIBLE_DEVICES", ""}});
  EXPECT_THAT(error_of(narrow.answer(2)), HasSubstr("3 classes"));
  EXPECT_EQ(std::ranges::count(narrow.err(), '\n'), 1) << narrow.err();
  EXPECT_THAT(error_of(flag.answer(2)), HasSubstr("--fast"));
  EXPECT_EQ(device.code(), 2);
  EXPECT_THAT(device.err(), HasSubstr("--device cpu"));
}

TEST(CommandLine, ValidateCountsWeightsAndNamesABadLabel) {
  const json answer = Child({"validate", "configs/gpt2-124m.yaml", "--json"}).answer();
  EXPECT_EQ(answer.at("parameters"), 124'475'904);

  const test::TemporaryFolder folder;
  folder.write("rows.csv", "x,y\n1,0\n2,7\n3,1\n");
  const auto file = folder.write(
      "step.yaml",
      "{data: {file: rows.csv, target: y, batch: 2}, model: [linear: 2], loss: cross_entropy}");
  EXPECT_THAT(error_of(Child({"validate", file, "--json"}).answer(2)), HasSubstr("rows.csv:3"));
}

TEST(CommandLine, ValidateRefusesWhatTrainingWouldStopAt) {
  const SmallFile file;
  const auto validating = [&](const std::string& model, const char* batch, const char* ranks) {
    return Child({"validate", file.path(), "--json", "--set=model=" + model, batch, ranks});
  };
  Child lone_row = validating("[batch_norm, linear: 3]", "--set=data.batch=71", "--ranks=1");
  Child uneven = validating("[all_reduce, linear: 3]", "--set=data.batch=8", "--ranks=4");
  Child unused = validating("[linear: 3, linear: {out: 3, from: x, frozen: true}]",
                            "--set=data.batch=8", "--ranks=1");
  EXPECT_THAT(error_of(lone_row.answer(2)), HasSubstr("one row"));
  EXPECT_THAT(error_of(uneven.answer(2)), HasSubstr("held-out batch has 18 in all"));
  EXPECT_THAT(error_of(unused.answer(2)), AllOf(HasSubstr("step.yaml:5"), HasSubstr("frozen")));
}

TEST(CommandLine, PlanShowsStreamsAndBuckets) {
  const json answer =
      Child({"plan", "configs/custom.yaml", "--device=cpu", "--ranks=2", "--dot", "--json"})
          .answer();
  std::vector<std::string> streams;
  for (const json& stream : answer.at("streams")) streams.push_back(stream.at("name"));
  EXPECT_THAT(streams, testing::IsSupersetOf({"urgent", "background", "comm"}));
  EXPECT_FALSE(answer.at("nodes").empty());
  EXPECT_FALSE(answer.at("buckets").empty());
  EXPECT_GT(answer.at("memory").at("temporary_bytes"), 0);
  EXPECT_THAT(answer.at("dot").get<std::string>(), testing::StartsWith("digraph"));
}

DEVICE_SUITE(Reports);

TEST_P(Reports, VerifyCoversEachTopology) {
  const json answer =
      Child({"verify", "configs/custom.yaml", device_flag(device()), "--topology=all", "--json"})
          .answer();
  EXPECT_EQ(answer.at("passed"), true);
  EXPECT_EQ(answer.at("results").size(), 5);
}

TEST_P(Reports, BenchTimesWhatItIsAskedFor) {
  const SmallFile file;
  const json answer =
      Child({"bench", file.path(), device_flag(device()), "--only=eager,serial", "--json"})
          .answer();
  ASSERT_EQ(answer.at("results").size(), 2);
  EXPECT_EQ(answer["results"][1].at("name"), "serial");
  for (const json& result : answer["results"]) {
    for (const char* key : {"us", "host_us", "startup_s"}) EXPECT_GT(result.at(key), 0) << key;
    EXPECT_GE(result.at("spread"), 1);
    EXPECT_EQ(result.at("held_mib").is_number(), on_gpu());
  }
}

TEST_P(Reports, BenchProfilesEachCall) {
  const SmallFile file;
  const json answer =
      Child({"bench", file.path(), device_flag(device()), "--profile", "--json"}).answer();
  EXPECT_GT(answer.at("bytes_per_us"), 0);
  double operations = 0;
  for (const json& call : answer.at("calls")) {
    EXPECT_GT(call.at("limit_us"), 0) << call;
    operations += call.at("operations").get<double>();
  }
  EXPECT_GT(operations, 0);
  EXPECT_EQ(Child({"bench", file.path(), "--profile", "--only=eager"}).code(), 2);
}

}  // namespace
}  // namespace stepgraph::cli
