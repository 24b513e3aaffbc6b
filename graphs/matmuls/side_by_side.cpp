#include "stepgraph/graphs/matmuls/side_by_side.h"

#include <algorithm>

#include "stepgraph/graphs/loops/attention.h"
#include "stepgraph/graphs/matmuls/multiplication.h"
#include "stepgraph/graphs/program/operators.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph::matmuls {
namespace {

std::optional<View> as_they_lie(const std::vector<View>& parts, size_t along) {
  View whole = parts[0];
  whole.sizes[along] = 0;
  for (const View& part : parts) {
    if (part != narrowed(whole, along, whole.sizes[along], part.sizes[along])) return std::nullopt;
    whole.sizes[along] += part.sizes[along];
  }
  return whole;
}

bool accepts(const Node& user, const View& before, View& after) {
  if (after.sizes != before.sizes) return false;
  for (size_t i = 0; i < after.sizes.size(); ++i) {
    if (after.sizes[i] == 1) after.strides[i] = before.strides[i];
  }
  if (user.op == own_calls::Matmul::op) return after.sizes.size() == 1 || is_aligned_matrix(after);
  if (has_trait(user.op, Trait::fused_attention) || user.op == own_calls::Attention::op)
    return after.sizes.size() == 4;
  return after.strides == before.strides &&
         (user.op == own_calls::Update::op || user.op == own_calls::ClipFactor::op ||
          user.op == own_calls::sum_squares_op);
}

// `layout` says where each element of `old`, which is plain, now lies.
bool redirect(Node& user, const View& old, const View& layout) {
  const auto moved = [&](const View& view) {
    return view.dtype == old.dtype ? composed(view, layout) : std::nullopt;
  };
  bool fits = !user.fence;
  if (std::optional<loops::Loop> loop = loops::single_loop(user)) {
    loop->change_each_access([&](loops::Instruction& access) {
      if (access.view.buffer != old.buffer) return;
      const std::optional<View> view = moved(access.view);
      fits = fits && view && is_element_access(access.op);
      if (fits) access.view = coalesced(*view);
    });
    if (!fits || !is_sound(*loop)) return false;
    user = loops::make_call({*loop}, user);
    return true;
  }
  change_each_view(user.arguments, [&](View& before) {
    if (before.buffer != old.buffer) return;
    std::optional<View> view = moved(before);
    fits = fits && view && accepts(user, before, *view);
    if (!fits) return;
    view->written = before.written;
    before = *view;
  });
  return fits &&
         (user.op != own_calls::Attention::op || loops::AttentionCall::of(user).is_supported());
}

}  // namespace

std::optional<View> SideBySide::join(const std::vector<View>& parts, size_t along) {
  if (std::optional<View> whole = as_they_lie(parts, along)) return whole;
  const std::vector<int> order = memory_order(parts[0]);
  View whole = parts[0];
  whole.sizes[along] = 0;
  for (const View& part : parts) {
    if (!rewriter_.is_private(part.buffer) || !is_plain(permuted(part, order)) ||
        part.bytes() != rewriter_.buffer(part.buffer).bytes ||
        part.sizes[along] * size_of(part.dtype) % 16 != 0 || !moved_.insert(part.buffer).second)
      return std::nullopt;
    whole.sizes[along] += part.sizes[along];
  }
  // With two dimensions at most, an order is its own inverse.
  whole = permuted(rewriter_.add_temporary(whole.dtype, permuted(whole, order).sizes), order);
  int64_t start = 0;
  for (const View& part : parts) {
    const View place = narrowed(whole, along, start, part.sizes[along]);
    if (!move(permuted(part, order), permuted(place, order))) return std::nullopt;
    start += part.sizes[along];
  }
  return whole;
}

bool SideBySide::move(const View& part, const View& place) {
  for (const int user : rewriter_.users(part.buffer)) {
    const Node& node = rewriter_[user].node;
    const auto is_part = [&](const auto& result) {
      return result && result->buffer == part.buffer;
    };
    if (std::ranges::none_of(node.results, is_part)) {
      Node& edited = edits_.try_emplace(user, node).first->second;
      if (!redirect(edited, part, coalesced(place))) return false;
      continue;
    }
    if (!has_trait(node.op, Trait::fused_attention) || node.fence) return false;
    copies_.emplace_back(user, copy_call(place, part, node));
    copies_.back().second.parts = {"aten::cat"};
  }
  return true;
}

bool SideBySide::commit(std::vector<int>& order) {
  for (auto& [entry, node] : edits_) rewriter_.replace(entry, std::move(node));
  for (auto& [entry, copy] : copies_)
    order.insert(std::ranges::find(order, entry) + 1, rewriter_.add(std::move(copy)));
  return !copies_.empty();
}

}  // namespace stepgraph::matmuls
