#include "stepgraph/graphs/loops/attention_streamed.h"

#include <algorithm>

#include <fmt/format.h>

#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::loops {
namespace {

constexpr int64_t step = 64;
constexpr int64_t notes_bytes = 8 * step;
constexpr int64_t deepest_ring = 6;

struct Sizes {
  explicit Sizes(const AttentionCall& call)
      : batch(call.tensors[AttentionCall::query].sizes[0]),
        heads(call.tensors[AttentionCall::query].sizes[1]),
        key_heads(call.tensors[AttentionCall::key].sizes[1]),
        queries(call.tensors[AttentionCall::query].sizes[2]),
        keys(call.tensors[AttentionCall::key].sizes[2]),
        boxes(ceil_div(call.tensors[AttentionCall::query].sizes[3], 64)),
        teams(call.streaming_teams) {}

  int64_t spans(int64_t length) const { return ceil_div(length, step * teams); }
  int64_t noted_steps() const { return batch * heads * spans(queries) * teams; }

  int64_t batch, heads, key_heads, queries, keys, boxes, teams;
};

}  // namespace

std::vector<LoopKernel> streamed_kernels(const AttentionCall& call) {
  const Sizes sizes(call);
  const int64_t owned = call.is_backward() && sizes.boxes > 1 ? 1 : 2;
  const auto slot_bytes = [&](int64_t parts) {  // with its barriers and its task's number
    return parts * sizes.boxes * step * 128 + notes_bytes + 32;
  };
  const int64_t other_bytes =
      1024 + sizes.teams * (step * 128 + owned * slot_bytes(call.is_backward() ? 2 : 1));
  const int64_t stages =
      std::min(deepest_ring, (hopper_shared_bytes - other_bytes) / slot_bytes(2));
  const int64_t shared_bytes = other_bytes + stages * slot_bytes(2);
  const std::string start = fmt::format(
      "#include \"attention_streamed.cuh\"\nusing namespace stepgraph::device;\nstruct Plan {{\n{}"
      "static constexpr int batch = {}, key_heads = {}, teams = {}, stages = {}, owned = {}, "
      "shared_bytes = {};\nstatic constexpr bool is_backward = {};\n}};\n"
      "struct Operands {{ void* at[{}]; }};\n",
      call.plan(), sizes.batch, sizes.key_heads, sizes.teams, stages, owned, shared_bytes,
      call.is_backward(), call.tensors.size() + 1);
  const auto kernel = [&](std::string_view function, bool takes_maps, Grid grid) {
    std::string name = "streamed_" + call.kernel_name(function);
    std::string text = fmt::format(
        "{}__global__ void __launch_bounds__({}, 1) {}("
        "const __grid_constant__ Operands operands{}) {{\n"
        "StreamedAttention<Plan>(operands.at).{}({});\n}}\n",
        start, grid.threads, name, takes_maps ? ", const __grid_constant__ AttentionMaps maps" : "",
        function, takes_maps ? "maps" : "");
    grid.early = true;
    return LoopKernel{{std::move(text), std::move(name)}, grid};
  };
  const int64_t tasks =
      sizes.batch * (sizes.heads * sizes.spans(sizes.queries) +
                     (call.is_backward() ? sizes.key_heads * sizes.spans(sizes.keys) : 0));
  const Grid grid{.blocks = static_cast<int>(tasks),
                  .threads = static_cast<int>(128 * (sizes.teams + 1)),
                  .shared_bytes = static_cast<int>(shared_bytes)};
  if (!call.is_backward()) return {kernel("forward", true, grid)};
  return {kernel("prepare", false, {static_cast<int>(2 * sizes.noted_steps()), 256}),
          kernel("backward", true, grid)};
}

int64_t scratch_bytes(const AttentionCall& call) {
  return call.is_backward() ? 16 + Sizes(call).noted_steps() * notes_bytes : 0;
}

TensorBoxes boxes_of_heads(const View& tensor) {
  TensorBoxes boxes{.sizes = {tensor.sizes.rbegin(), tensor.sizes.rend()}, .box = {64, step}};
  for (const size_t i : {2, 1, 0})
    boxes.strides.push_back(tensor.sizes[i] > 1 ? tensor.strides[i] : tensor.sizes[3]);
  return boxes;
}

}  // namespace stepgraph::loops
