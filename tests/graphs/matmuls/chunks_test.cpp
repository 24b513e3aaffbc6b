#include "stepgraph/graphs/plan/memory.h"
#include "stepgraph/tests/graphs/fusion/rewrites.h"

namespace stepgraph {
namespace {

using namespace test;

// Its result takes 1 GiB. `also` may use that, which is %3, or its softmax, which is %4.
Program wide_head(const std::string& also = "") {
  return lowered(fmt::format(R"(
    input %0 8388608
    outside %1 268435456
    outside %2 268435456
    %3:bf16[4096,131072] = aten::mm(%0:bf16[4096,1024], %1:bf16[1024,131072])
    %4:bf16[4096,131072] = aten::_softmax(%3:bf16[4096,131072], 1, false)
    %5:bf16[4096,1024] = aten::mm(%4:bf16[4096,131072], %1:bf16[131072,1024]{{1,131072}})
    {}
    return %5:bf16[4096,1024])",
                             also));
}

TEST(ChunkRows, TakesAFrozenHeadInLargeChunksUnasked) {
  const Program chunked = pass_named("chunk-rows")(wide_head());
  EXPECT_EQ(chunked.nodes.size(), 4 * 3) << calls_of(chunked);
  EXPECT_LT(bytes_on_one_stream(chunked), 0.26 * bytes_on_one_stream(wide_head()));
}

TEST(ChunkRows, SumsAWeightsGradientOnlyWhereMemoryIsShort) {
  const Program trained = wide_head(R"(
    %6:bf16[1024,131072] = aten::mm(%0:bf16[1024,4096]{1,1024}, %4:bf16[4096,131072])
    aten::add_.Tensor(%2!:bf16[1024,131072], %6:bf16[1024,131072], 1))");
  expect_no_change(pass_named("chunk-rows"), trained);
  constexpr int64_t room = int64_t{3} << 29;
  EXPECT_LE(bytes_on_one_stream(pass_named("chunk-rows", {.room = room})(trained)), room);
}

TEST(ChunkRows, LeavesRowsThatNeedEachOther) {
  for (const char* also :
       {"aten::copy_(%2!:bf16[131072], %3:bf16[131072]+131072, false)",
        "aten::copy_(%2!:bf16[4096,4096], %4:bf16[4096,4096]{1,131072}, false)",
        "aten::cumsum_(%4!:bf16[4096,131072], 0, none)",
        "aten::copy_(%0!:bf16[2048,1024]+2097152, %3:bf16[2048,1024]{262144,1}, false)"})
    expect_no_change(pass_named("chunk-rows", {.room = 0}), wide_head(also));
}

}  // namespace
}  // namespace stepgraph
