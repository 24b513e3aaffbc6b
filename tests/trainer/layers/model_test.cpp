#include "stepgraph/trainer/layers/model.h"

#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include <ATen/ATen.h>

#include "stepgraph/support/scope.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/trainer/layers/built.h"
#include "stepgraph/tests/trainer/stepfile/data_folder.h"

namespace stepgraph::test {
namespace {

using at::Tensor;
using testing::ElementsAre;

const std::string labelled = "x: [4], y: {classes: 3}";
const std::string trained = "loss: cross_entropy\noptimizer: sgd\n";

std::string custom(const std::string& layers, const std::string& after = "") {
  return step_text(
      labelled, layers + ", linear: {out: 3, name: head}",
      trained + "streams: {topology: custom, named: {side: low}, after: {" + after + "}}");
}

TEST(Model, NamesParametersAsSequentialDoes) {
  const Model model = build(step_text("x: [4]", R"(
      linear: 4, relu,
      repeat: {name: blocks, times: 2, layers: [relu, rms_norm]},
      residual: {layers: [rms_norm: {name: norm}], skip: [rms_norm]},
      residual: {inline: true, layers: [relu, rms_norm]},
      batch_norm: {affine: false})"));
  EXPECT_THAT(names_of(model.named_parameters()),
              ElementsAre("0.weight", "0.bias", "blocks.0.1.weight", "blocks.1.1.weight",
                          "3.norm.weight", "3.skip.0.weight", "5.weight"));
  EXPECT_THAT(names_of(model.named_buffers()),
              ElementsAre("6.running_mean", "6.running_var", "6.num_batches_tracked"));
  const Traits& traits = model.summary().traits;
  EXPECT_TRUE(traits.kinks && traits.batch_norm && !traits.dropout);
  EXPECT_FALSE(build(step_text("x: [4]", "gelu")).summary().traits.kinks);
}

TEST(Model, RunsEachLayerInItsScope) {
  std::vector<std::string> scopes;
  const auto note = [&](const Tensor& x, const LayerCollective& /*call*/) {
    scopes.push_back(Scope::current());
    return x;
  };
  const Model model = build(step_text("x: [1]", R"(all_reduce,
      repeat: {name: r, times: 2, layers: [residual: {inline: true, layers: [all_reduce: {name: a}]}]})"),
                            {.collective = note});
  run(model, at::ones({4, 1}));
  EXPECT_THAT(scopes, ElementsAre("0", "r.0.a", "r.1.a"));
}

TEST(Model, TiedWeightsAreOneParameterAlsoAfterConverting) {
  Model model = build(
      step_text("x: {classes: 5}", "embedding: {dim: 3, name: e}, linear: {tie: e, bias: false}"));
  EXPECT_EQ(model.summary().parameters, 15);
  model.to(at::kDouble);
  const std::vector<NamedTensor> state = model.state_dict();
  EXPECT_THAT(names_of(model.named_parameters()), ElementsAre("e.weight"));
  EXPECT_THAT(names_of(state), ElementsAre("e.weight", "1.weight"));
  const Tensor& weight = state[0].tensor;
  EXPECT_TRUE(weight.is_same(state[1].tensor) && weight.is_leaf() && weight.requires_grad());
  EXPECT_EQ(weight.scalar_type(), at::kDouble);
  EXPECT_TRUE(run(model, at::arange(5)).allclose(weight.matmul(weight.t())));
  expect_misfit(step_text("x: [4]", "linear: {out: 3, name: a}, linear: {tie: a}"), "[3, 3]",
                "[3, 4]");
}

TEST(Model, ListsHandDownInitAndFrozen) {
  const Model model = build(step_text("x: [2]", R"(sequential: {
      frozen: true, init: {weight: zeros, bias: ones},
      layers: [linear: 2, layer_norm, linear: {out: 2, frozen: false, init: {weight: ones}}]})"));
  std::vector<float> sums;
  std::vector<bool> trains;
  for (const NamedTensor& parameter : model.named_parameters()) {
    sums.push_back(parameter.tensor.sum().item<float>());
    trains.push_back(parameter.tensor.requires_grad());
  }
  EXPECT_THAT(sums, ElementsAre(0, 2, 2, 2, 4, 2));
  EXPECT_THAT(trains, ElementsAre(false, false, false, false, true, true));
  expect_misfit(step_text(labelled, "linear: {out: 3, frozen: true}", trained),
                "every parameter is frozen");
  expect_misfit(step_text("x: [2]", "relu: {frozen: true}"), "no parameters");
}

TEST(Model, TheFirstGroupThatMatchesWins) {
  const auto with_groups = [](const std::string& groups) {
    return step_text(
        labelled, "linear: {out: 4, frozen: true}, linear: 4, linear: {out: 3, name: head}",
        "loss: cross_entropy\noptimizer: {type: sgd, lr: 1, groups: [" + groups + "]}");
  };
  const std::vector<ParameterGroup> groups =
      build(with_groups("{match: head.*, lr: 2}, {max_dims: 1, lr: 3}")).parameter_groups();
  ASSERT_EQ(groups.size(), 3U);
  EXPECT_THAT(names_of(groups[0].parameters), ElementsAre("head.weight", "head.bias"));
  EXPECT_THAT(names_of(groups[1].parameters), ElementsAre("1.bias"));
  EXPECT_THAT(names_of(groups[2].parameters), ElementsAre("1.weight"));
  EXPECT_EQ(groups[1].settings.lr, 3);
  EXPECT_EQ(groups[2].settings.lr, 1);
  expect_misfit(with_groups("{match: haed.*}"), "step.yaml:4: optimizer.groups.0", "head.weight");
}

TEST(Model, CrossEntropyTakesTheClassesLast) {
  const Model model = build(step_text("x: [5, 3], y: {shape: [5], classes: 3}", "identity",
                                      "loss: {type: cross_entropy, label_smoothing: 0.1}"));
  const Tensor logits = at::randn({4, 5, 3});
  const Tensor target = logits.argmax(-1);
  target[0].copy_(logits[0].argmin(-1));
  EXPECT_EQ(model.summary().classes, 3);
  EXPECT_TRUE(model.loss(logits, target)
                  .allclose(at::cross_entropy_loss(logits.mT(), target, {}, at::Reduction::Mean,
                                                   -100, 0.1)));
  EXPECT_EQ(model.correct(logits, target).item<int64_t>(), 15);
}

TEST(Model, ElementwiseLossesNeverBroadcast) {
  const Tensor output = at::tensor({2.0F, -1.0F, 3.0F}).unsqueeze(1);
  const Tensor target = at::tensor({1.0F, 0.0F, 0.0F});
  const auto with_loss = [](const std::string& loss) {
    return build(step_text("x: [1], y: []", "identity", "loss: " + loss));
  };
  EXPECT_FLOAT_EQ(with_loss("squared_error").loss(output, target).item<float>(), 11.0F / 3);
  const Model binary = with_loss("{type: binary_cross_entropy, pos_weight: 2}");
  const Tensor terms = at::softplus(at::tensor({-2.0F, -2.0F, -1.0F, 3.0F}));
  EXPECT_TRUE(binary.loss(output, target).allclose(terms.sum() / 3));
  EXPECT_EQ(binary.correct(output, target).item<int64_t>(), 2);
}

TEST(Model, RefusesALossThatDoesNotFit) {
  expect_misfit(step_text(labelled, "linear: 2", trained), "step.yaml:3: loss", "3 classes");
  expect_misfit(step_text(labelled, "reshape: [2, 2]", trained), "[rows, 2, 2]", "[rows, 3]");
  expect_misfit(step_text(labelled, "linear: 1", "loss: mse"), "floating-point");
  expect_misfit(step_text("x: [4], y: [2]", "relu", "loss: mse"), "[rows, 4]", "[rows, 2]");
  expect_misfit(step_text("x: [4], y: []", "relu", trained), "whole numbers");
}

TEST(Model, ResolvesStreamsWithinTheSameRound) {
  const StreamOptions streams = build(custom(R"(repeat: {name: r, times: 2, layers: [
      identity: {name: in}, tanh: {name: a, stream: side, after: b}, relu: {name: b, from: in},
      add: [a, b]]})",
                                             "bucket.0: r.1.backward"))
                                    .summary()
                                    .streams;
  std::vector<std::string> found;
  found.reserve(streams.placements.size() + streams.orderings.size());
  for (const Placement& placement : streams.placements) {
    found.push_back(placement.scope + " on " + placement.stream);
  }
  for (const Ordering& order : streams.orderings)
    found.push_back(order.later + " after " + order.earlier);
  EXPECT_THAT(found, ElementsAre("r.0.a on side", "r.1.a on side", "bucket.0 after r.1.backward",
                                 "r.0.a after r.0.b", "r.1.a after r.1.b"));
}

TEST(Model, NamesACycle) {
  expect_misfit(custom("relu: {name: a, after: c}, relu: {name: b}, relu: {name: c}"),
                "step.yaml:2: model.0.relu.after", "a -> b -> c -> a");
  expect_misfit(custom("relu: {name: a, after: b}, relu: {name: b, from: x, after: a}"),
                "b -> a -> b");
  expect_misfit(custom("relu: {name: a, after: a}"), "a -> a");
  expect_misfit(custom("sequential: {name: s, layers: [relu: {after: s}]}"), "cycle");
  expect_misfit(custom("relu: {after: bucket.0}"), "bucket.0");
  expect_misfit(custom("relu: {name: a}", "head.backward: a.backward"),
                "head.backward -> a.backward -> head.backward");
  expect_misfit(custom("relu", "bucket.0: bucket.1"), "bucket.0 -> bucket.1 -> bucket.0");
}

TEST(Model, RefusesUnknownAndClashingNames) {
  expect_misfit(custom("relu: {name: stem}, relu: {from: stme}"), "model.1.relu.from", "\"stem\"?");
  expect_misfit(custom("relu: {from: head}"), "no earlier layer");
  expect_misfit(custom("relu: {after: haed}"), "\"head\"?");
  expect_misfit(custom("relu: {stream: sied}"), "\"side\"?");
  expect_misfit(custom("relu: {name: head}"), "two layers");
  expect_misfit(custom("relu: {name: loss}"), "another name");
}

TEST(Model, ChecksLargeModelsWithoutAllocatingAndRefusesAbsurdOnes) {
  const ModelSummary deep =
      check_text(step_text("x: [900]", "repeat: {times: 5000, layers: [linear: 900, relu]}"));
  EXPECT_EQ(deep.parameters, int64_t{5000} * 900 * 901);
  expect_misfit(
      step_text("x: [1]",
                "repeat: {times: 50000, layers: [repeat: {times: 50000, layers: [relu]}]}"),
      "100000 layers");
  expect_misfit(step_text("x: [1e9]", "linear: 1e9"), "limit", "parameters");
  expect_misfit(step_text("x: [1, 1, 1]", "adaptive_avg_pool: 1e9"), "limit");
}

TEST(Configs, AllFitTogetherAndTheWorkloadsHaveTheirSize) {
  const DataFolder data;
  for (const char* name : {"digits.csv", "shakespeare.txt"}) data.write(name, "");
  std::map<std::string, int64_t> parameters;
  for (const auto& entry : std::filesystem::directory_iterator(repository_file("configs"))) {
    if (entry.path().extension() != ".yaml") continue;
    std::string first_line;
    std::getline(std::ifstream(entry.path()), first_line);
    EXPECT_EQ(first_line, "# yaml-language-server: $schema=schema.json");
    const StepFile file = load_step_file(entry.path());
    BatchLayout layout = layout_of(file);
    const Field bytes{"input", {file.data.context}, 256};
    if (file.data.format == DataSpec::Format::text) layout = {{bytes}, bytes};
    if (file.data.format == DataSpec::Format::csv)
      layout = {{{"input", {64}}}, Field{"label", {}, 10}};
    parameters[entry.path().stem()] = check_model(file, layout).parameters;
  }
  EXPECT_EQ(parameters["mlp"], 267280);
  EXPECT_EQ(parameters["dlrm"], 17333057);
  EXPECT_EQ(parameters["resnet18"], 11173962);
  EXPECT_EQ(parameters["gpt-11m"], 10844160);
  EXPECT_EQ(parameters["gpt2-124m"], 124475904);
  EXPECT_EQ(parameters["shakespeare"], parameters["gpt-11m"]);
}

DEVICE_SUITE(ModelOnDevice);

TEST_P(ModelOnDevice, HasTheCpusWeightsAndGivesEachAGradient) {
  const std::string text =
      step_text("x: [2, 4, 4], y: {classes: 3}", "conv: 4, batch_norm, flatten, linear: 3",
                trained + "channels_last: true");
  const std::vector<NamedTensor> reference = build(text).named_parameters();
  const Model model = build(text, {.device = device()});
  const Tensor target = at::randint(3, {4}, at::kLong).to(device());
  model.loss(run(model, at::randn({4, 2, 4, 4}).to(device())), target).backward();
  for (size_t i = 0; i < reference.size(); ++i) {
    const Tensor parameter = model.named_parameters()[i].tensor;
    EXPECT_EQ(parameter.device(), device());
    EXPECT_EQ(parameter.strides(), reference[i].tensor.strides());
    EXPECT_TRUE(parameter.cpu().equal(reference[i].tensor));
    EXPECT_TRUE(parameter.grad().defined());
  }
}

}  // namespace
}  // namespace stepgraph::test
