#include "stepgraph/graphs/loops/attention.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "stepgraph/graphs/loops/attention_streamed.h"
#include "stepgraph/graphs/loops/source.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/program/views.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::loops {
namespace {

bool has_sizes_to_hold(const std::vector<int64_t>& queries, const std::vector<int64_t>& keys) {
  constexpr int64_t longest_sequence = 256;
  constexpr int64_t widest_head = 64;  // a warp keeps the sums of two gradients in its registers
  return std::max(queries[2], keys[2]) <= longest_sequence && queries[1] == keys[1] &&
         queries[3] % 16 == 0 && queries[3] <= widest_head;
}

bool has_sizes_to_stream(const std::vector<int64_t>& queries, const std::vector<int64_t>& keys) {
  constexpr int64_t widest_head = 128;
  constexpr int64_t most_rows = int64_t{1} << 30;
  return keys[1] > 0 && queries[1] % keys[1] == 0 && queries[3] % 8 == 0 &&
         queries[3] <= widest_head &&
         queries[0] * queries[1] * (queries[2] + keys[2] + 512) <= most_rows;
}

// The kernel of kernels/device/attention.cuh.
LoopKernel holding_kernel(const AttentionCall& call) {
  const std::vector<int64_t>& sizes = call.tensors[AttentionCall::query].sizes;
  const int64_t query_rows = 16 * ceil_div(sizes[2], 16);
  const int64_t key_rows = 16 * ceil_div(call.tensors[AttentionCall::key].sizes[2], 16);
  // More would leave a thread too few registers in backward.
  const int64_t team_warps = call.in_warpgroups ? 4 : 1;
  const int64_t most_teams = (call.is_backward() ? 8 : 16) / team_warps;
  const int64_t turns = ceil_div(call.is_backward() ? std::max(query_rows, key_rows) : query_rows,
                                 16 * team_warps * call.blocks_each_head);
  const int64_t teams = ceil_div(turns, ceil_div(turns, most_teams));
  const std::string_view direction = call.is_backward() ? "backward" : "forward";
  std::string name = call.kernel_name(direction);
  std::string text = fmt::format(
      "#include \"attention.cuh\"\n{}using namespace stepgraph::device;\n"
      "struct Plan {{\n{}static constexpr int blocks = {}, teams = {};\n"
      "using Team = {}<T, width>;\n}};\nstruct Operands {{ void* at[{}]; }};\n"
      "__global__ void __launch_bounds__({}, 1) {}(const __grid_constant__ Operands operands) {{\n"
      "Attention<Plan>(operands.at).{}();\n}}\n",
      call.in_warpgroups ? "#include \"attention_warpgroups.cuh\"\n" : "", call.plan(),
      call.blocks_each_head, teams, call.in_warpgroups ? "Warpgroup" : "OneWarp",
      call.tensors.size(), 32 * team_warps * teams, name, direction);
  const int64_t rows = 2 * key_rows + (call.is_backward() ? 2 : 1) * query_rows;
  return {{std::move(text), std::move(name)},
          {.blocks = static_cast<int>(sizes[0] * sizes[1] * call.blocks_each_head),
           .threads = static_cast<int>(32 * team_warps * teams),
           .shared_bytes = static_cast<int>(2 * rows * sizes[3] + 8 * query_rows),
           .early = true}};
}

}  // namespace

AttentionCall AttentionCall::of(const Node& node) {
  using own_calls::Attention;
  const auto count = [&](size_t place) {
    return static_cast<int>(*node.arguments[place].get<int64_t>());
  };
  AttentionCall call{.is_causal = *node.arguments[Attention::is_causal].get<bool>(),
                     .scale = *node.arguments[Attention::scale].get<double>(),
                     .blocks_each_head = count(Attention::blocks_each_head),
                     .in_warpgroups = *node.arguments[Attention::in_warpgroups].get<bool>(),
                     .streaming_teams = count(Attention::streaming_teams)};
  for (const size_t place : {Attention::read, Attention::written}) {
    for (const Argument& tensor : own_calls::list_at(node, place))
      call.tensors.push_back(*tensor.get<View>());
  }
  return call;
}

bool AttentionCall::is_supported() const {
  const std::vector<int64_t>& queries = tensors[query].sizes;
  const std::vector<int64_t>& keys = tensors[key].sizes;
  if (queries.size() != 4 || keys.size() != 4 || !is_half(tensors[query].dtype) ||
      !(is_streamed() ? has_sizes_to_stream : has_sizes_to_hold)(queries, keys))
    return false;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const View& tensor = tensors[i];
    const auto& side = i == key || i == value || i == of_key || i == of_value ? keys : queries;
    std::vector wanted{queries[0], side[1], side[2]};
    if (i != logs) wanted.push_back(queries[3]);
    if (tensor.sizes != wanted || tensor.numel() == 0 ||
        tensor.dtype != (i == logs ? DType::f32 : tensors[query].dtype))
      return false;
    if (i == logs) continue;
    if (is_streamed() && distinct_elements(tensor) < tensor.numel()) return false;
    if (tensor.strides[3] != 1 || tensor.offset % 8 != 0 ||
        std::any_of(tensor.strides.begin(), tensor.strides.end() - 1,
                    [](int64_t stride) { return stride % 8 != 0; }))
      return false;
  }
  return (!is_causal || keys[2] == queries[2]) && scale > 0x1p-30 && scale < 0x1p30;
}

std::vector<LoopKernel> AttentionCall::kernels() const {
  return is_streamed() ? streamed_kernels(*this) : std::vector{holding_kernel(*this)};
}

std::string AttentionCall::plan() const {
  constexpr std::array names{"Query",         "Key",         "Value",
                             "Output",        "Logs",        "OutputGradient",
                             "QueryGradient", "KeyGradient", "ValueGradient"};
  const std::vector<int64_t>& sizes = tensors[query].sizes;
  std::string text = fmt::format(
      "using T = {};\nstatic constexpr int heads = {}, queries = {}, keys = {}, width = {};\n"
      "static constexpr bool is_causal = {};\nstatic constexpr float scale = {:a}F;\n",
      cuda_type(tensors[query].dtype), sizes[1], sizes[2], tensors[key].sizes[2], sizes[3],
      is_causal, static_cast<float>(scale));
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::vector<int64_t>& strides = tensors[i].strides;
    text += fmt::format("using {} = Heads<{}, {}, {}>;\n", names.at(i), strides[0], strides[1],
                        strides[2]);
  }
  return text;
}

std::string AttentionCall::kernel_name(std::string_view what) const {
  const std::vector<int64_t>& sizes = tensors[query].sizes;
  return fmt::format("attention_{}_{}x{}x{}", what, sizes[2], tensors[key].sizes[2], sizes[3]);
}

}  // namespace stepgraph::loops
