#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "stepgraph/tests/support/testing.h"
#include "stepgraph/tests/trainer/stepfile/written.h"
#include "stepgraph/trainer/stepfile/step_file.h"

namespace stepgraph::test {
namespace {

std::string with_rate(const std::string& rate) {
  return small_step + "optimizer:\n  type: sgd\n  lr: " + rate + "\n";
}

TEST(StepSyntax, ReadsEverySpellingOfANumberAlike) {
  for (const char* rate : {"1e-3", "1.0e-3", "0.001", "+1E-3", ".001", "'1e-3'"}) {
    EXPECT_EQ(load_text(with_rate(rate)).optimizer->defaults.lr, 0.001) << rate;
  }
  for (const char* steps : {"10000", "10_000", "1e4", "010000"}) {
    EXPECT_EQ(load_text(small_step + "train: {steps: " + steps + "}").train.steps, 10000) << steps;
  }
  EXPECT_EQ(load_text(small_step + "seed: 9007199254740993").seed, 9007199254740993U);
}

TEST(StepSyntax, RefusesBadNumbersWithFileLineAndKey) {
  for (const char* rate : {"1e-3x", ".nan", "nan", ".inf", "-1", "1e999", "0,001", "", "[1]"}) {
    expect_refused(with_rate(rate), "step.yaml:6: optimizer.lr", "a number of 0 or more");
  }
  expect_refused(small_step + "train: {steps: 2.5}", "train.steps", "whole number");
  expect_refused(small_step + "seed: 99999999999999999999", "seed", "whole number");
  expect_refused(small_step + "version: 2", "version", "Write 1");
  expect_refused(small_step + "deterministic: maybe", "true or false");
}

TEST(StepSyntax, NamesBothLinesOfARepeatedKey) {
  expect_refused(with_rate("1") + "  lr: 2\n", "step.yaml:7: optimizer.lr", "line 6 and line 7");
}

TEST(StepSyntax, SuggestsTheRightWord) {
  expect_refused(small_step + "optimiser: sgd", "step.yaml:4", "Did you mean \"optimizer\"?");
  expect_refused(small_step + "precision: bf61", "Did you mean \"bf16\"?");
  expect_refused(small_step + "train: {steps:5}", "space after the colon");
  expect_refused("model:\n  - relu\n  - linaer: 3", "step.yaml:3: model.1", "\"linear\"?");
  expect_refused("model:\n  - linear: 3\n    name: a", "step.yaml:3", "options under");
  expect_refused("model: [relu]", "\"data\" is missing");
}

TEST(StepSyntax, ReadsFilesAsEditorsSaveThem) {
  const std::string text = with_rate("0.5");
  std::string crlf;
  std::string cr;
  std::string little_endian = "\xFF\xFE";
  std::string big_endian = "\xFE\xFF";
  for (const char c : text) {
    crlf += c == '\n' ? "\r\n" : std::string{c};
    cr += c == '\n' ? '\r' : c;
    little_endian += {c, '\0'};
    big_endian += {'\0', c};
  }
  for (const std::string& saved : {"\xEF\xBB\xBF" + text, crlf, cr, little_endian, big_endian,
                                   "---\n" + text + "...\n", text + "---\n"}) {
    const StepFile file = load_text(saved);
    EXPECT_EQ(file.optimizer->defaults.lr, 0.5);
    EXPECT_EQ(file.optimizer->where.line, saved.starts_with("---") ? 5 : 4);
  }
}

TEST(StepSyntax, ExplainsTextThatIsNoStepFile) {
  expect_refused(small_step + "train:\n\tsteps: 5\n", "step.yaml:5", "tab");
  expect_refused(small_step + "train:\n\xC2\xA0\xC2\xA0steps: 5\n", "step.yaml:5", "no-break");
  expect_refused(small_step + "seed:\xC2\xA0" + "1\n", "step.yaml:4", "no-break");
  expect_refused("```yaml\n" + small_step + "```\n", "step.yaml:1", "Markdown");
  expect_refused(small_step + "train: {steps: 5\n", "not valid YAML");
  expect_refused(small_step + "---\nseed: 1\n", "step.yaml:5", "second YAML document");
  expect_refused(small_step + "seed: !include x\n", "!include");
  expect_refused(small_step + "anchors: \"a\nseed: 1\n", "not valid YAML");
  expect_refused("", "not a step file");
  expect_refused(",", "step.yaml");
  expect_refused(std::string("PK\3\4\0\0", 6), "not a text file");
  EXPECT_THAT([] { load_step_file("no/such.yaml"); }, throws<InputError>("no/such.yaml", "open"));
  EXPECT_THAT([] { load_step_file("configs"); }, throws<InputError>("folder"));
}

TEST(StepSyntax, ExpandsAnchorsAndMergeKeys) {
  const StepFile file = load_text(small_step +
                                  "anchors: [&a {type: sgd, lr: 1}, &b {lr: 2, momentum: &m 0.5}]\n"
                                  "optimizer: {momentum: 0.9, <<: [*a, *b], dampening: *m}\n");
  EXPECT_EQ(file.optimizer->defaults.lr, 1);
  EXPECT_EQ(file.optimizer->defaults.own.at("momentum")[0], 0.9);
  EXPECT_EQ(file.optimizer->defaults.own.at("dampening")[0], 0.5);
}

TEST(StepSyntax, EnforcesItsLimits) {
  std::string laughs = small_step + "anchors:\n  - &a0 [x, x]\n";
  std::string chain = laughs;
  for (int i = 1; i < 80; ++i) {
    laughs += fmt::format("  - &a{0} [*a{1}, *a{1}, *a{1}, *a{1}]\n", i, i - 1);
    chain += fmt::format("  - &a{} [*a{}]\n", i, i - 1);
  }
  expect_refused(laughs, "limit of 1000000 values");
  expect_refused(chain, "at most 64 deep");
  expect_refused(small_step + "anchors: &a [*a]", "inside its own anchor");
  expect_refused("anchors: " + std::string(10'000, '['), "at most 64 deep");
  expect_refused(small_step + std::string(3 << 20, '#'), "at most 2.0 MiB");
  expect_refused("model: [repeat: {times: 1e9, layers: [relu]}]", "times", "up to 50000");
}

TEST(StepOverrides, ReachIntoTablesListsAndShorthands) {
  const StepFile file =
      load_text(small_step, {"optimizer=sgd", "optimizer.lr=3e-4", "model.0.linear=64",
                             "model.0.linear.bias=false", "model.1.relu.name=r",
                             "loss.label_smoothing=0.1", "streams.topology=custom",
                             "streams.after.bucket.0=[r.backward]", "data.random.x=[2, 2]"});
  EXPECT_EQ(file.optimizer->kind->name, "SGD");
  EXPECT_EQ(file.optimizer->defaults.lr, 3e-4);
  EXPECT_EQ(file.model.items[0]["out"].integer, 64);
  EXPECT_FALSE(file.model.items[0]["bias"].flag);
  EXPECT_EQ(file.model.items[1]["name"].text, "r");
  EXPECT_EQ(file.loss->label_smoothing, 0.1);
  EXPECT_EQ(file.streams.orderings.at(0).later, "bucket.0");
  EXPECT_EQ(file.data.fields[0].shape, (std::vector<int64_t>{2, 2}));
}

TEST(StepOverrides, RemoveWithNullAndLeaveOtherAliasesAlone) {
  const StepFile file =
      load_text(small_step, {"loss=null", "model=[&a {linear: {out: 5}}, relu, *a]",
                             "model.0.linear.out=7", "model.1=null"});
  EXPECT_FALSE(file.loss);
  ASSERT_EQ(file.model.items.size(), 2U);
  EXPECT_EQ(file.model.items[0]["out"].integer, 7);
  EXPECT_EQ(file.model.items[1]["out"].integer, 5);
}

TEST(StepOverrides, ErrorsNameTheFlag) {
  for (const std::string argument :
       {"optimizer.lr=-1", "optimizer.lrr=1", "seed", "seed=", "=1", "seed.x=1", "seed=[",
        "model.3.linear=1", "model.x=relu", "model.1.linear=4", "model.0=linaer", "data=5"}) {
    EXPECT_THAT([&] { load_text(with_rate("1"), {argument}); },
                throws<InputError>("--set " + argument + ":"));
  }
}

TEST(StepSchema, TheCommittedFileIsCurrent) {
  std::ifstream stream(repository_file("configs/schema.json"));
  const std::string committed(std::istreambuf_iterator<char>(stream), {});
  if (committed == step_file_schema()) return;
  const std::string fresh = testing::TempDir() + "stepgraph-schema.json";
  std::ofstream(fresh) << step_file_schema();
  FAIL() << "The tables of keys have changed. Run: cp " << fresh << " configs/schema.json";
}

TEST(StepSchema, OffersNothingThatIsRefused) {
  EXPECT_THAT(step_file_schema(), testing::HasSubstr("measured"));
}

}  // namespace
}  // namespace stepgraph::test
