// A large tensor that is scaled only for matmuls with small factors leaves its scale to those. That
// is LoRA's backward, which then writes no scaled copy of each layer's gradient:
//
//   (2 g) b  ->  g (2 b)
#include <algorithm>
#include <cmath>
#include <map>

#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace fusion;
using own_calls::Matmul;
using own_calls::view_at;

constexpr int64_t fewest_elements = 1 << 19;  // whose copy costs more than a launch
constexpr int64_t least_ratio = 16;           // of those to the other factor's
constexpr double most_binades = 10;

struct Scaling {
  View from;
  View to;
  double scale = 1;
};

// A float16 factor could overflow where the tensor does not.
std::optional<Scaling> scaling_of(const Rewriter& rewriter, int entry) {
  const std::optional<Loop>& loop = rewriter[entry].loop;
  constexpr std::array form{Op::load, Op::constant, Op::mul};
  if (!loop || !std::ranges::equal(loop->values, form, {}, &Instruction::op) ||
      loop->values[2].arguments != std::vector{0, 1} || loop->effects.size() != 1 ||
      loop->effects[0].op != Op::store || loop->effects[0].arguments != std::vector{2})
    return std::nullopt;
  Scaling found{loop->values[0].view, loop->effects[0].view, loop->values[1].number};
  const auto& [from, to, scale] = found;
  const bool suits = from.dtype == to.dtype && to.dtype != DType::f16 &&
                     std::abs(std::log2(std::abs(scale))) <= most_binades &&
                     to.numel() >= fewest_elements && is_plain(to) && from.buffer != to.buffer &&
                     rewriter.is_private(to.buffer);
  return suits ? std::optional(std::move(found)) : std::nullopt;
}

// A matmul that reads the tensor as it was, and the place of the factor that is still to be scaled.
struct Unscaled {
  Node call;
  size_t small = 0;
};

std::optional<Unscaled> unscaled(const Node& user, const Scaling& scaling) {
  if (user.op != Matmul::op || user.fence || !Matmul::is_bare(user)) return std::nullopt;
  const auto is_scaled = [&](size_t place) {
    return view_at(user, place).buffer == scaling.to.buffer;
  };
  const size_t large = is_scaled(Matmul::left) ? Matmul::left : Matmul::right;
  Unscaled made{user, Matmul::left + Matmul::right - large};
  const View& factor = view_at(user, large);
  if (is_scaled(Matmul::out) || is_scaled(made.small) || factor.dtype != scaling.to.dtype ||
      factor.extent() > scaling.to.extent() ||
      least_ratio * view_at(user, made.small).numel() > scaling.to.numel())
    return std::nullopt;
  const std::optional<View> before = composed(factor, scaling.from);
  if (!before || before->sizes != factor.sizes || !is_aligned_matrix(*before)) return std::nullopt;
  made.call.arguments[large] = {*before};
  return made;
}

// By entry. Nothing unless all users can do without the scaled copy.
std::map<int, Unscaled> users_unscaled(const Rewriter& rewriter, int entry,
                                       const Scaling& scaling) {
  const std::set<int>& users = rewriter.users(scaling.to.buffer);
  const int last = *users.rbegin();
  if (*users.begin() != entry || last - entry > window ||
      !rewriter.conflicts({scaling.from}, entry, last + 1).empty() ||
      std::ranges::any_of(index_range(entry, last), [&](int i) { return rewriter[i].node.fence; }))
    return {};
  std::map<int, Unscaled> all;
  for (const int user : users) {
    if (user == entry) continue;
    std::optional<Unscaled> made = unscaled(rewriter[user].node, scaling);
    if (!made) return {};
    all.emplace(user, std::move(*made));
  }
  return all;
}

// Dense, and by rows or by columns as the factor is.
View add_like(Rewriter& rewriter, const View& factor) {
  std::vector<int> order = index_range(0, std::ssize(factor.sizes));
  if (factor.strides.back() != 1) std::swap(order.back(), order[order.size() - 2]);
  return permuted(rewriter.add_temporary(factor.dtype, permuted(factor, order).sizes), order);
}

Program move_scales(Program program) {
  Rewriter rewriter(std::move(program));
  const int count = rewriter.size();
  std::vector<std::vector<int>> added_before(count);
  for (int entry = 0; entry < count; ++entry) {
    const std::optional<Scaling> scaling = scaling_of(rewriter, entry);
    if (!scaling) continue;
    std::map<int, Unscaled> users = users_unscaled(rewriter, entry, *scaling);
    for (auto& [user, made] : users) {
      const View small = view_at(made.call, made.small);
      const View scaled = add_like(rewriter, small);
      lower::Builder builder(scaled);
      builder.store(scaled, builder.load(small) * scaling->scale);
      added_before[user].push_back(
          rewriter.add(loops::make_call({builder.loop()}, rewriter[entry].node)));
      made.call.arguments[made.small] = {scaled};
      rewriter.replace(user, std::move(made.call));
    }
    if (!users.empty()) rewriter.remove(entry);
  }
  std::vector<int> order;
  for (int entry = 0; entry < count; ++entry) {
    order.insert(order.end(), added_before[entry].begin(), added_before[entry].end());
    order.push_back(entry);
  }
  return std::move(rewriter).finish(order);
}

const RegisterPass move_scales_pass("move-scales", move_scales);

}  // namespace
}  // namespace stepgraph
