#include "stepgraph/graphs/tensors/host_copies.h"

#include <ATen/ATen.h>

#include "stepgraph/tests/support/devices.h"

namespace stepgraph {
namespace {

using namespace test;

DEVICE_SUITE(HostCopies);

TEST_P(HostCopies, PutBackEachBitAndTouchNoOther) {
  at::manual_seed(0);
  constexpr int64_t side = 2100;  // more than one piece
  at::Tensor nearly_zeros = at::zeros({side + 2, side});
  nearly_zeros[side][side - 1].fill_(-0.0);
  for (const at::Tensor& values :
       {at::randn_like(nearly_zeros), at::zeros_like(nearly_zeros), nearly_zeros}) {
    const at::Tensor all = values.to(device(), at::kFloat, false, true);
    const at::Tensor inner = all.narrow(0, 1, side);
    for (const at::Tensor& part : {inner, inner.t(), inner.narrow(1, 3, side - 3), inner[7]}) {
      const at::Tensor kept = snapshot_on(at::kCPU, part);
      copy_into(part.fill_(1), kept);
      EXPECT_TRUE(all.cpu().view(at::kInt).equal(values.view(at::kInt))) << part.strides();
    }
  }
}

}  // namespace
}  // namespace stepgraph
