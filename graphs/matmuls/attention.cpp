// Gives attention to generated kernels, where those are faster.
#include "stepgraph/graphs/loops/attention.h"

#include <algorithm>
#include <cmath>

#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/operators.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using loops::AttentionCall;
using own_calls::view_at;

// Flash attention on a GPU takes no mask, so its places are not in the table.
std::optional<AttentionPlaces> places_of(const std::string& op) {
  constexpr size_t none = SIZE_MAX;
  if (op == "aten::_scaled_dot_product_flash_attention") return AttentionPlaces{none, 3, 4};
  if (op == "aten::_scaled_dot_product_flash_attention_backward")
    return AttentionPlaces{none, 10, 11};
  const AttentionPlaces* places = attention_places(op);
  return places != nullptr ? std::optional(*places) : std::nullopt;
}

// Some back ends add a dimension to the logarithms, or pad their rows.
View one_for_each_query(View logs, const View& query) {
  if (logs.sizes.size() < 3 || logs.sizes[2] < query.sizes[2]) return logs;
  logs.sizes = {logs.sizes[0], logs.sizes[1], query.sizes[2]};
  logs.strides.resize(3);
  return logs;
}

// What it reads and then what it writes, or less where the call has no such tensor.
std::vector<View> tensors_of(Rewriter& rewriter, const Node& node, bool is_backward) {
  std::vector<View> all;
  const auto add = [&](const std::optional<View>& view) {
    if (view) all.push_back(*view);
  };
  for (size_t i = 0; i < 3; ++i) add(view_at(node, is_backward ? i + 1 : i));
  if (is_backward) {
    const size_t output = node.op.find("efficient") != std::string::npos ? 5 : 4;
    const View* logs = node.arguments[output + 1].get<View>();
    if (logs == nullptr) return all;
    all.insert(all.end(),
               {view_at(node, output), one_for_each_query(*logs, all[0]), view_at(node, 0)});
    for (size_t i = 0; i < 3; ++i) add(node.results[i]);
    return all;
  }
  add(node.results[0]);
  const std::optional<View>& logs = node.results[1];
  add(logs && logs->numel() > 0
          ? one_for_each_query(*logs, all[0])
          : rewriter.add_temporary(DType::f32, {all[0].sizes.begin(), all[0].sizes.end() - 1}));
  return all;
}

// The library's backward takes more of forward's results, and may read the padding of `logs`.
bool has_only_own_readers(const Rewriter& rewriter, int entry) {
  const Node& forward = rewriter[entry].node;
  for (size_t i = 1; i < forward.results.size(); ++i) {
    if (!forward.results[i]) continue;
    const int buffer = forward.results[i]->buffer;
    const auto is_librarys = [&](int user) {
      return user != entry && rewriter[user].node.op != own_calls::Attention::op;
    };
    if (!rewriter.is_private(buffer) || std::ranges::any_of(rewriter.users(buffer), is_librarys))
      return false;
  }
  return true;
}

int64_t shared_bytes_at(int capability) {
  return (capability == 90 || capability == 100 ? 227 : capability == 80 ? 163 : 99) << 10;
}

std::vector<AttentionCall> ways_to_attend(AttentionCall call, int capability) {
  std::vector<AttentionCall> all;
  const int64_t length = call.tensors[AttentionCall::query].sizes[2];
  call.in_warpgroups = capability == 90 && length > 32;
  if (call.is_supported() && call.kernels()[0].grid.shared_bytes <= shared_bytes_at(capability)) {
    for (int blocks = 1; blocks == 1 || length > int64_t{32} * blocks; blocks *= 2)
      all.emplace_back(call).blocks_each_head = blocks;
  }
  if (!call.in_warpgroups) return all;
  // More would leave a thread too few registers.
  const bool is_wide = call.tensors[AttentionCall::query].sizes[3] > 64;
  const int most_teams = call.is_backward() ? 2 : is_wide ? 3 : 4;
  for (call.streaming_teams = 2; call.streaming_teams <= most_teams; ++call.streaming_teams) {
    if (call.is_supported()) all.push_back(call);
  }
  return all;
}

std::vector<Candidate> candidates_for(Rewriter& rewriter, int entry, bool is_backward,
                                      int capability) {
  const Node& node = rewriter[entry].node;
  const std::optional<AttentionPlaces> at = places_of(node.op);
  if (!at || node.fence || node.op.ends_with("_backward") != is_backward ||
      *node.arguments[at->dropout].get<double>() != 0 || view_at(node, 0).sizes.size() != 4 ||
      (at->mask < node.arguments.size() && node.arguments[at->mask].get<View>() != nullptr) ||
      (!is_backward && !has_only_own_readers(rewriter, entry)))
    return {};
  const double* scale = node.arguments.back().get<double>();
  AttentionCall call{tensors_of(rewriter, node, is_backward),
                     *node.arguments[at->is_causal].get<bool>(),
                     scale != nullptr ? *scale : 1 / std::sqrt(view_at(node, 0).sizes[3])};
  const size_t read = is_backward ? AttentionCall::of_query : AttentionCall::output;
  if (call.tensors.size() != read + (is_backward ? 3 : 2)) return {};
  std::array<Argument::List, 2> lists;
  for (size_t i = 0; View tensor : call.tensors) {
    tensor.written = i++ >= read;
    lists.at(tensor.written ? 0 : 1).push_back({tensor});
  }
  return mapped(ways_to_attend(call, capability), [&](const AttentionCall& way) {
    Candidate candidate{{entry}, node};
    Node& made = candidate.call;
    made.op = own_calls::Attention::op;
    made.arguments = {{lists[0]},
                      {lists[1]},
                      {way.is_causal},
                      {way.scale},
                      {int64_t{way.blocks_each_head}},
                      {way.in_warpgroups},
                      {int64_t{way.streaming_teams}}};
    made.results.clear();
    made.draw.reset();
    made.take_in(node);
    return candidate;
  });
}

// Backward goes first, since forward can follow only where that is no longer the library's.
Program generate_attention(Program program, const PassOptions& options) {
  const auto attends = [](const Node& node) { return has_trait(node.op, Trait::fused_attention); };
  if (options.target.capability == 0 || !options.target.time) return program;
  for (const bool is_backward : {true, false}) {
    if (std::ranges::none_of(program.nodes, attends)) break;
    Rewriter rewriter(std::move(program));
    std::vector<Choice> choices;
    for (int entry = 0; entry < rewriter.size(); ++entry) {
      Choice choice{{entry},
                    candidates_for(rewriter, entry, is_backward, options.target.capability)};
      if (!choice.candidates.empty()) choices.push_back(std::move(choice));
    }
    program = settle(std::move(rewriter), choices, options.target);
  }
  return program;
}

const RegisterPass attention_pass("attention", generate_attention);

}  // namespace
}  // namespace stepgraph
