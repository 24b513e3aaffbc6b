// The command on several ranks.
#include <unistd.h>

#include "stepgraph/collectives/rendezvous/sockets.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/trainer/cli/command.h"

namespace stepgraph {
namespace {

using nlohmann::json;
using test::Command;
using testing::HasSubstr;

class RanksCommand : public test::OnEachDevice {
 protected:
  static std::vector<std::string> on_device(std::vector<std::string> arguments) {
    arguments.insert(arguments.end(),
                     {on_gpu() ? "--device=cuda" : "--device=cpu", "--share-gpu", "--json"});
    return arguments;
  }

  test::TemporaryFolder folder;
  // 37 rows leave a last batch that two ranks cannot share evenly.
  std::string file = folder.write("step.yaml", R"(
data: {random: {x: [40], y: [3]}, rows: 37, target: y, batch: 8}
model: [linear: 50, tanh, linear: 3]
loss: squared_error
optimizer: {type: adamw, clip: 0.5}
train: {steps: 9, log_every: 3}
)");
};

INSTANTIATE_TEST_SUITE_P(, RanksCommand, testing::Values("cpu", "gpu"),
                         [](const auto& run) { return run.param; });

TEST_P(RanksCommand, ChecksEveryCollective) {
  Command command(on_device(
      {"collectives", "--ranks=2", "--max-bytes=40000", "--iterations=2", "--types=bf16,int64"}));
  const json answer = command.answer();
  EXPECT_EQ(answer.at("passed"), true);
  EXPECT_EQ(answer.at("results").size(), (7 * 2 * 2 + 1) * (on_gpu() ? 2 : 1));
  for (const json& row : answer.at("results")) {
    const double bandwidth = row.at("bytes").get<double>() / row.at("us").get<double>() / 1e3;
    const bool halved = row.at("operation") == "all_gather" ||
                        row.at("operation") == "all_to_all" ||
                        row.at("operation") == "reduce_scatter";
    EXPECT_DOUBLE_EQ(row.at("busbw_gbps"), halved ? bandwidth / 2 : bandwidth) << row;
  }
  EXPECT_EQ(Command({"collectives", "--only=allreduce"}).code(), 2);
}

TEST_P(RanksCommand, TwoTorchrunAgentsTrainOneShardedModel) {
  const Listener listener = listen_on_loopback("127.0.0.1", 0);
  close(listener.socket);
  const auto agent = [&](int node) {
    return on_device({"-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1",
                      "--node-rank=" + std::to_string(node), "--master-addr=127.0.0.1",
                      "--master-port=" + std::to_string(listener.port), "--no-python",
                      Command::path_of("stepgraph"), "train", file, "--no-save",
                      "--set=collectives.shard=optimizer"});
  };
  const std::string python = test::repository_file(".venv/bin/python");
  Command first(agent(0), {}, python.c_str());
  Command second(agent(1), {}, python.c_str());
  Command alone(on_device({"train", file, "--no-save", "--set=data.batch=16"}));
  const json answer = first.answer();
  EXPECT_EQ(second.code(), 0) << second.err();
  EXPECT_EQ(answer.at("ranks"), 2);
  EXPECT_NEAR(answer.at("loss"), alone.answer().at("loss"), 1e-5);
}

TEST_P(RanksCommand, VerifiesShardingBf16AndCollectiveLayers) {
  const std::string model =
      "[linear: 50, all_gather, linear: 30, all_to_all, tanh, reduce_scatter, linear: 3]";
  Command command(
      on_device({"verify", file, "--ranks=2", "--set=data.rows=32", "--set=model=" + model,
                 "--set=collectives={shard: optimizer, reduce_in: bf16}"}));
  EXPECT_EQ(command.answer().at("passed"), true);
}

// Small buckets, a tied weight, a frozen layer and a `from` that reaches into an earlier block.
constexpr const char* blocks_file = R"(
data:
  random: {ids: {shape: [6], classes: 50}, next: {shape: [6], classes: 50}}
  target: next
  rows: 45
  validation: 0.24
  batch: 4
model:
  - embedding: {name: tokens, dim: 38}
  - repeat:
      name: blocks
      times: 2
      layers:
        - residual: [layer_norm: {name: norm}, attention: {heads: 2}]
        - residual: [linear: {out: 70, frozen: true}, gelu, linear: 38]
  - concat: {from: [blocks.0.0.norm, blocks], dim: -1}
  - linear: 38
  - linear: {tie: tokens, bias: false}
loss: cross_entropy
optimizer: {type: adamw, lr: 0.01, eps: 1e-4, clip: 0.5}
collectives: {bucket_mb: 0.03, shard: parameters}
train: {steps: 6, accumulate: 2}
)";

TEST_P(RanksCommand, VerifiesShardedParametersAgainstWholeOnes) {
  const std::string blocks = folder.write("blocks.yaml", blocks_file);
  for (const std::string precision : {"float32", "bf16"}) {
    Command command(
        on_device({"verify", blocks, "--ranks=2", "--steps=2", "--set=precision=" + precision}));
    EXPECT_EQ(command.answer().at("passed"), true) << command.err();
  }
}

TEST_P(RanksCommand, ShardedParametersResumeFromWholeOnesAndTheOtherWayRound) {
  const std::string blocks = folder.write("blocks.yaml", blocks_file);
  const auto train = [&](std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), {"train", blocks, "--ranks=2"});
    return Command(on_device(arguments)).answer();
  };
  const std::string out = "--out=" + (folder.path() / "run").string();
  const std::string unsharded = "--set=collectives.shard=none";
  const json whole = train({"--no-save", "--steps=9", unsharded});
  train({out, "--steps=3"});
  train({out, "--steps=6", "--resume", unsharded});
  const json mixed = train({out, "--steps=9", "--resume"});
  EXPECT_NEAR(mixed.at("loss"), whole.at("loss"), 1e-4);
  EXPECT_NEAR(mixed.at("validation_loss"), whole.at("validation_loss"), 1e-4);
}

TEST(RanksCommandOnGpu, RefusesMoreRanksThanGpus) {
  REQUIRE_GPU();
  Command command({"collectives", "--ranks=" + std::to_string(gpu_count() + 1)});
  EXPECT_EQ(command.code(), 2);
  EXPECT_THAT(command.err(), HasSubstr("--share-gpu"));
}

}  // namespace
}  // namespace stepgraph
