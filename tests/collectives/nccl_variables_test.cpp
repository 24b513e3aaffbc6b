#include "stepgraph/collectives/backends/nccl_setup.h"
#include "stepgraph/collectives/rendezvous/sockets.h"
#include "stepgraph/support/error.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

using testing::Contains;
using testing::Key;
using testing::Not;
using testing::Pair;

const std::vector<RankSetup> two_machines{{"a", "gpu 0"}, {"b", "gpu 1"}};
const std::vector<RankSetup> one_machine{{"a", "gpu 0"}, {"a", "gpu 1"}};

TEST(NcclVariables, LoopbackIsForRanksOnOneMachineWhereverTheStoreIs) {
  EXPECT_THAT(nccl_variables({.size = 2, .host = "localhost"}, two_machines, false),
              Not(Contains(Key("NCCL_SOCKET_IFNAME"))));
  EXPECT_THAT(nccl_variables({.size = 2, .host = "node1"}, one_machine, false),
              Contains(Pair("NCCL_SOCKET_IFNAME", "lo")));
  EXPECT_THAT(nccl_variables({.size = 2, .key = "split/1/"}, one_machine, false),
              Not(Contains(Key("NCCL_SOCKET_IFNAME"))));
}

TEST(NcclVariables, BuffersAreNotRegisteredInGraphs) {
  const RankSetup other = RankSetup::decode(RankSetup{machine_id(), {"\n\0id", 4}}.encode());
  EXPECT_EQ(other.gpu, std::string("\n\0id", 4));
  EXPECT_THAT(nccl_variables({.size = 2}, {two_machines[0], other}, false),
              Contains(Pair("NCCL_GRAPH_REGISTER", "0")));
}

TEST(NcclVariables, RanksShareAGpuOnlyIfAsked) {
  const std::vector sharing(2, one_machine[0]);
  EXPECT_THAT([&] { nccl_variables({.size = 2}, sharing, false); },
              test::throws<InputError>("--share-gpu"));
  EXPECT_EQ(nccl_variables({.rank = 1, .size = 2}, sharing, true).at("NCCL_HOSTID"),
            "stepgraph-rank-1");
}

}  // namespace
}  // namespace stepgraph
