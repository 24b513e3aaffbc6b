// Attention whose mask depends on no input and no state has that mask worked out while compiling.
// If it hides nothing, or just the later positions, the call goes without it. The kernels then read
// no mask, and skip the hidden half.
#include <algorithm>
#include <map>

#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/operators.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/program/text.h"

namespace stepgraph {
namespace {

enum class Mask : uint8_t { other, empty, causal };

// The calls that make a view from nothing, as a program whose output it is.
std::optional<Program> made_from_nothing(const Program& program, const View& view, int before) {
  Program part{.buffers = program.buffers, .outputs = {view}};
  std::set<int> needed{view.buffer};
  for (int place = before; place-- > 0;) {
    const Node& node = program.nodes[place];
    const std::vector<Access> touched = accesses(node);
    const auto is_needed = [&](const Access& one) {
      return one.writes && needed.contains(one.buffer);
    };
    if (std::ranges::none_of(touched, is_needed)) continue;
    if (node.effect != Effect::none || node.draw || !node.op.starts_with("aten::"))
      return std::nullopt;
    for (const Access& access : touched) {
      if (!program.is_temporary(access.buffer) && !has_trait(node.op, Trait::ignores_values))
        return std::nullopt;
      if (access.writes || !has_trait(node.op, Trait::ignores_values)) needed.insert(access.buffer);
    }
    part.nodes.push_back(node);
  }
  std::ranges::reverse(part.nodes);
  return program.is_temporary(view.buffer) ? std::optional(std::move(part)) : std::nullopt;
}

Mask kind_of(const Program& program, View mask, int place, const Target& target) {
  // Torch itself takes the first for minus infinity in 16 bits, and people write -1e9 for it.
  const float hiding = loops::is_half(mask.dtype) && !target.is_cpu ? -65504 : -9e8;
  const size_t rank = mask.sizes.size();
  if (rank < 2 || !loops::is_floating(mask.dtype)) return Mask::other;
  for (size_t i = 0; i + 2 < rank; ++i) {
    if (mask.strides[i] == 0) mask.sizes[i] = 1;
  }
  const std::optional<Program> part = made_from_nothing(program, mask, place);
  if (!part) return Mask::other;
  const std::vector<float> values = target.evaluate(*part);
  if (std::ranges::all_of(values, [](float value) { return value == 0; })) return Mask::empty;
  const int64_t length = mask.sizes.back();
  if (mask.sizes[rank - 2] != length) return Mask::other;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const bool fits = i % length > i / length % length ? values[i] <= hiding : values[i] == 0;
    if (!fits) return Mask::other;
  }
  return Mask::causal;
}

// With dropout the mask stays, since the kernel without one draws otherwise.
Program drop_masks(Program program, const PassOptions& options) {
  if (!options.target.evaluate) return program;
  std::map<std::string, Mask> known;
  std::vector<int> versions(program.buffers.size());
  bool has_changed = false;
  for (int place = 0; place < std::ssize(program.nodes); ++place) {
    Node& node = program.nodes[place];
    for (const auto [buffer, writes] : accesses(node)) versions[buffer] += writes ? 1 : 0;
    const AttentionPlaces* at = attention_places(node.op);
    const View* mask = at != nullptr ? node.arguments[at->mask].get<View>() : nullptr;
    if (mask == nullptr || *node.arguments[at->dropout].get<double>() != 0) continue;
    if (at->needs_tensor && node.results.size() > 3 && node.results[3])
      continue;  // the mask's gradient
    const auto [kind, is_new] =
        known.try_emplace(to_text(*mask) + " " + std::to_string(versions[mask->buffer]));
    if (is_new) kind->second = kind_of(program, *mask, place, options.target);
    if (kind->second == Mask::other) continue;
    if (kind->second == Mask::causal) node.arguments[at->is_causal] = {true};
    node.arguments[at->mask] = at->needs_tensor ? Argument{UndefinedTensor()} : Argument();
    has_changed = true;
  }
  return has_changed ? registered_passes().at("dead-code")(std::move(program), options) : program;
}

const RegisterPass masks_pass("attention-masks", drop_masks);

}  // namespace
}  // namespace stepgraph
