#include "stepgraph/trainer/stepfile/step_file.h"

#include <filesystem>
#include <string>

#include "stepgraph/tests/support/testing.h"
#include "stepgraph/tests/trainer/stepfile/data_folder.h"
#include "stepgraph/tests/trainer/stepfile/written.h"

namespace stepgraph::test {
namespace {

using testing::ElementsAre;

std::string with_data(const std::string& data) {
  return "model: [relu]\ndata: {batch: 2, " + data + "}\n";
}

OptimizerSpec optimizer(const std::string& text) {
  return *load_text(small_step + "train: {steps: 300}\noptimizer: " + text).optimizer;
}

TEST(StepFile, ReadsTheDigitsRecipe) {
  const DataFolder folder;
  folder.write("digits.csv", "");
  const StepFile file = load_step_file(repository_file("configs/digits.yaml"));
  EXPECT_EQ(file.data.format, DataSpec::Format::csv);
  EXPECT_THAT(file.data.target, ElementsAre("label"));
  EXPECT_EQ(file.data.scale, 0.0625);
  EXPECT_EQ(file.data.batch, 64);
  EXPECT_EQ(file.data.validation, 0.2);
  EXPECT_EQ(file.model.items.size(), 5U);
  EXPECT_EQ(file.loss->kind, LossSpec::Kind::cross_entropy);
  EXPECT_EQ(file.precision, Precision::float32);
  EXPECT_EQ(file.streams.topology, Topology::parallel);
  EXPECT_EQ(file.collectives.timeout_s, 600);
  EXPECT_EQ(load_text(small_step).collectives.timeout_s, 600);
  EXPECT_EQ(file.collectives.bucket_mb, 25);
  EXPECT_EQ(file.train.steps, 700);
}

TEST(StepFile, OptimizersHavePyTorchsDefaults) {
  const GroupSettings adamw = optimizer("adamw").defaults;
  EXPECT_EQ(adamw.lr, 1e-3);
  EXPECT_EQ(adamw.weight_decay, 0.01);
  EXPECT_THAT(adamw.own.at("betas"), testing::ElementsAre(0.9, 0.999));
  EXPECT_EQ(adamw.own.at("eps")[0], 1e-8);
  EXPECT_EQ(optimizer("adam").defaults.weight_decay, 0);
  EXPECT_EQ(optimizer("sgd").defaults.own.at("momentum")[0], 0);
  EXPECT_FALSE(optimizer("sgd").clip);
}

TEST(StepFile, GroupsInheritWhatTheyDoNotSet) {
  const OptimizerSpec spec = optimizer(
      "{type: adamw, lr: 0.5, groups: [{max_dims: 1, weight_decay: 0}, {match: a*, lr: 2}]}");
  EXPECT_EQ(spec.groups[0].settings.lr, 0.5);
  EXPECT_EQ(spec.groups[0].settings.weight_decay, 0);
  EXPECT_EQ(spec.groups[1].settings.lr, 2);
  EXPECT_EQ(spec.groups[1].settings.weight_decay, 0.01);
}

TEST(StepFile, SchedulesEndAtTheFinalRateAndTheLastStep) {
  const RateSchedule cosine =
      optimizer("{type: sgd, lr: 2, schedule: {type: cosine, warmup: 10, final_lr: 0.5}}").schedule;
  EXPECT_EQ(cosine.kind, RateSchedule::Kind::cosine);
  EXPECT_EQ(cosine.warmup, 10);
  EXPECT_EQ(cosine.steps, 300);
  EXPECT_EQ(cosine.final_factor, 0.25);
  EXPECT_EQ(
      optimizer("{type: sgd, schedule: {type: step, every: 5, gamma: 0.5}}").schedule.factor(10),
      0.25);
}

TEST(StepFile, RefusesOptimizerSettingsThatMakeNoSense) {
  const std::string start = small_step + "optimizer: ";
  expect_refused(start + "{type: adam, momentum: 0.9}", "optimizer.momentum",
                 "for rmsprop and sgd, not for adam");
  expect_refused(start + "{type: sgd, groups: [{match: a, eps: 1}]}", "groups.0.eps",
                 "not for sgd");
  expect_refused(start + "{type: sgd, groups: [{lr: 1}]}", "which parameters");
  expect_refused(start + "{type: sgd, nesterov: true}", "needs a `momentum`");
  expect_refused(start + "{type: adam, betas: [0.9, 1]}", "betas.1", "just under 1");
  expect_refused(start + "{type: sgd, schedule: step}", "needs `every`");
  expect_refused(start + "{type: sgd, schedule: {final_lr: 0}}", "not for constant");
  expect_refused(start + "{type: sgd, schedule: {type: linear, final_lr: 1}}", "above");
  expect_refused(with_data("random: {x: [1]}") + "optimizer: sgd", "needs a loss");
}

TEST(StepFile, RefusesWhatIsNotSupportedYet) {
  expect_refused(small_step + "precision: fp16\noptimizer: {type: sgd, skip: false}",
                 "has to skip");
  expect_refused(small_step + "train: {accumulate: 2}", "step.yaml:4: train.accumulate",
                 "optimizer");
  expect_refused(small_step + "streams: {topology: measured, budget_s: -1}", "budget_s");
}

TEST(StepFile, CustomStreamsAreNeverIgnoredUnasked) {
  const StepFile file =
      load_step_file(repository_file("configs/custom.yaml"), {"streams.topology=serial"});
  EXPECT_EQ(file.streams.topology, Topology::serial);
  EXPECT_EQ(file.streams.streams.at(0).priority, Priority::high);
  expect_refused(small_step + "streams: {named: {a: low}}", "topology: custom");
  expect_refused("model: [residual: [relu: {after: x}]]\ndata: {batch: 1}", "topology: custom");
  expect_refused(small_step + "streams: {topology: custom, named: {main: low}}", "always there");
}

TEST(StepData, FindsFilesBesideTheStepFileAndSortsGlobs) {
  const TemporaryFolder folder;
  const std::filesystem::path inner = folder.path() / "[1]";
  std::filesystem::create_directory(inner);
  for (const char* name : {"[1]/z.txt", "[1]/b.md", "[1]/a.md", "[1]/t.TSV"})
    folder.write(name, "");
  const auto load = [&](const std::string& data) {
    return load_step_file(folder.write("[1]/step.yaml", with_data(data))).data;
  };
  const DataSpec text = load("file: [z.txt, '*.md'], context: 4");
  EXPECT_EQ(text.format, DataSpec::Format::text);
  EXPECT_THAT(text.files, ElementsAre(inner / "z.txt", inner / "a.md", inner / "b.md"));
  EXPECT_EQ(load("file: t.TSV").format, DataSpec::Format::csv);
  EXPECT_EQ(load("file: z.txt, format: csv, delimiter: tab").delimiter, '\t');
  EXPECT_THAT([&] { load("file: z.txt, target: y"); }, throws<InputError>("format: csv"));
  EXPECT_THAT([&] { load("file: z.txt"); }, throws<InputError>("needs `context`"));
  EXPECT_THAT([&] { load("file: '*.md', format: csv"); }, throws<InputError>("one file"));
}

TEST(StepData, FallsBackToTheDataFolder) {
  const DataFolder folder;
  const std::string text = with_data("file: elsewhere/rows.csv");
  expect_refused(text, "step.yaml:2: data.file", "rows.csv", "make data", "STEPGRAPH_DATA");
  const std::filesystem::path file = folder.write("rows.csv", "");
  EXPECT_THAT(load_text(text).data.files, ElementsAre(file));
}

TEST(StepData, ReadsRandomFields) {
  const DataSpec data =
      load_text(with_data("rows: 8, random: {a: [2, 3], b: {classes: 5}, c: {type: binary}}")).data;
  EXPECT_EQ(data.rows, 8);
  EXPECT_THAT(data.fields[0].shape, ElementsAre(2, 3));
  EXPECT_EQ(data.fields[1].kind, RandomField::Kind::integers);
  EXPECT_EQ(data.fields[2].kind, RandomField::Kind::binary);
  expect_refused(with_data("random: {x: [1], label: []}, target: lable"), "\"label\"?");
  expect_refused(with_data("random: {x: [1]}, target: x"), "no input");
  expect_refused(with_data("random: {x: [1]}") + "loss: mse", "needs a target");
  expect_refused(with_data("random: {x: [1e9, 1e9, 1e9]}"), "limit");
}

}  // namespace
}  // namespace stepgraph::test
