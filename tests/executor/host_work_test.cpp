#include "stepgraph/executor/follow/host_work.h"

#include <ATen/ATen.h>

#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

using c10::IValue;

class WorkOnTheHost : public testing::Test {
 protected:
  IValue call(const char* name, const char* overload, std::vector<IValue> stack) {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
    op.schema().checkAndNormalizeInputs(stack);
    const std::vector<IValue> arguments = stack;
    op.callBoxed(stack);
    is_covered = work.note(OperatorFacts(op), {op, arguments, stack[0]});
    return stack[0];
  }
  IValue draw() { return call("aten::rand", "", {std::vector<int64_t>()}); }
  IValue read(const IValue& tensor) { return call("aten::_local_scalar_dense", "", {tensor}); }

  HostWork work;
  bool is_covered = false;
};

TEST_F(WorkOnTheHost, OnLiteralsGivesLiteralsOfThatPart) {
  const IValue sum = call("aten::sum", "", {call("aten::arange", "", {5})});
  read(sum);
  EXPECT_TRUE(is_covered && work.is_literal(sum.toTensor().storage()) && work.draws().empty());
  call("aten::add", "Tensor", {sum, at::ones({})});
  EXPECT_FALSE(is_covered);
  call("aten::neg_", "", {sum});
  EXPECT_FALSE(is_covered);
  work.begin_part();
  read(sum);
  EXPECT_FALSE(is_covered);
}

TEST_F(WorkOnTheHost, MayOnlyBranchOnADraw) {
  const IValue drawn = draw();
  EXPECT_TRUE(is_covered);
  EXPECT_FALSE(work.has_only_literals({&drawn, 1}));
  read(drawn);
  EXPECT_FALSE(is_covered);
  call("aten::nonzero", "", {drawn});
  EXPECT_FALSE(is_covered);
}

TEST_F(WorkOnTheHost, DrawsAgainAndGoesBackForAnotherBranch) {
  const IValue drawn = call("aten::rand", "", {std::vector<int64_t>{1}});
  const bool branch = read(call("aten::lt", "Scalar", {drawn.toTensor().squeeze_(), 0.5})).toBool();
  ASSERT_TRUE(is_covered);
  const HostDraws draws(work.draws());
  for (int seed = 0; seed < 16; ++seed) {
    at::manual_seed(seed);
    const std::array stream{at::rand({}).item<float>(), at::rand({}).item<float>()};
    const bool goes_on = seed % 4 > 0;
    const bool holds = (stream[0] < 0.5) == branch && goes_on;
    at::manual_seed(seed);
    EXPECT_EQ(draws.repeat([&] { return goes_on; }), holds);
    EXPECT_EQ(at::rand({}).item<float>(), stream.at(holds ? 1 : 0));
  }
}

}  // namespace
}  // namespace stepgraph
