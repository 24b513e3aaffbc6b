// A cluster of blocks takes a band of rows through all of a chain's loops, and waits for no other
// cluster. So wherever two of the loops touch the same memory, a row may meet only itself.
#include <algorithm>
#include <bit>

#include "stepgraph/graphs/loops/chain.h"
#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph {
namespace {

using namespace matmuls;

constexpr size_t most_loops = 24;
constexpr size_t most_shapes_timed = 4;
constexpr int warps = 8;
constexpr double meeting_microseconds = 0.8;  // of a cluster, which has to wait for its stores
constexpr double sending_microseconds = 0.6;
constexpr int64_t most_columns = 512;           // that one block takes
constexpr int64_t most_weight_bytes = 1 << 20;  // which each cluster reads
constexpr double most_delay = 5;  // microseconds, of the chain's start for a later loop's operand

// The bytes that an access reaches for row 0, and how far they move for each later row.
struct Stripe {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t step = 0;
};

std::optional<Stripe> stripe_of(const Loop& loop, const Instruction& access) {
  const View& view = access.view;
  const bool is_left =
      access.op == Op::factor && &access == &loop.left() && &access != &loop.right();
  if (!is_left && !is_element_access(access.op)) return std::nullopt;
  const auto split = split_at(view, is_left ? view.sizes.back() : loop.columns);
  if (!split || split->rows.sizes.size() > 1) return std::nullopt;
  const int64_t size = size_of(view.dtype);
  return Stripe{view.offset * size, view.offset * size + split->columns.extent(),
                split->rows.strides[0] * size};
}

bool keeps_to_its_rows(const Loop& earlier, const Loop& later) {
  bool keeps = true;
  earlier.for_each_access([&](const Instruction& one) {
    later.for_each_access([&](const Instruction& other) {
      if ((!is_effect(one.op) && !is_effect(other.op)) || !may_overlap(one.view, other.view))
        return;
      const std::optional<Stripe> a = stripe_of(earlier, one);
      const std::optional<Stripe> b = stripe_of(later, other);
      keeps = keeps && a && b && a->step == b->step &&
              std::max(a->end, b->end) - std::min(a->begin, b->begin) <= a->step;
    });
  });
  return keeps;
}

// The loop as a part of a chain over this many rows.
std::optional<Loop> as_stage(std::optional<Loop> loop, int64_t rows) {
  if (!loop || loop->elements % rows != 0 || !can_time(*loop) || is_staged(*loop))
    return std::nullopt;
  if (loop->columns == 0) loop->columns = loop->elements / rows;
  const bool suits = loop->matmul() != nullptr ? loop->left().view.sizes.size() == 2 &&
                                                     loop->right().view.bytes() <= most_weight_bytes
                                               : loop->columns <= most_columns;
  return suits && loop->rows() == rows && is_sound(*loop) ? loop : std::nullopt;
}

std::optional<Tiled> tile_stage(Loop loop, int rows, int cluster) {
  const int64_t share = loop.reduces_rows() ? loop.columns : ceil_div(loop.columns, cluster);
  const auto columns = static_cast<int>(std::bit_ceil<uint64_t>(std::max<int64_t>(share, 16)));
  if (loop.matmul() != nullptr) {
    const std::vector<Tiled> all = tilings(loop, {rows, columns, warps});
    return all.empty() ? std::nullopt : std::optional(all[0]);
  }
  loop.tile = {rows, columns, 1, warps};
  const bool has_room = std::ranges::all_of(loop.effects, [&](const Instruction& effect) {
    return effect.op != Op::column_sum || effect.view.sizes[0] * rows >= loop.rows();
  });
  return has_room ? std::optional(Tiled{loop, estimate(loop)}) : std::nullopt;
}

// Wherever shared memory has room for it.
void hold_left_factors(std::vector<Loop>& chain) {
  for (size_t i = 0; i + 1 < chain.size(); ++i) {
    if (chain[i + 1].matmul() == nullptr) continue;
    const View left = coalesced(chain[i + 1].left().view);
    std::vector<Instruction>& effects = chain[i].effects;
    const auto store = std::ranges::find_if(effects, [&](const Instruction& effect) {
      return effect.op == Op::store && effect.view == left;
    });
    if (store == effects.end() || chain[i].elements != left.numel()) continue;
    effects.insert(effects.begin(), {Op::hold, store->type, store->arguments});
    if (!lay_out(chain).fits()) effects.erase(effects.begin());
  }
}

struct Shaped {
  std::vector<Loop> loops;
  double microseconds = 0;
};

std::optional<Shaped> shaped(const std::vector<Loop>& stages, int rows, int cluster) {
  Shaped chain;
  for (const Loop& stage : stages) {
    std::optional<Tiled> tiled = tile_stage(stage, rows, cluster);
    if (!tiled) return std::nullopt;
    tiled->loop.follows = !chain.loops.empty();
    chain.loops.push_back(std::move(tiled->loop));
    chain.microseconds += tiled->microseconds;
  }
  const loops::Layout layout = lay_out(chain.loops);
  if (layout.cluster != cluster || !layout.fits()) return std::nullopt;
  hold_left_factors(chain.loops);
  for (const loops::Link& link : lay_out(chain.loops).links) {
    if (cluster > 1)
      chain.microseconds += link.sends_to ? sending_microseconds : meeting_microseconds;
  }
  return chain;
}

class Chainer {
 public:
  Chainer(Program program, const Target& target)
      : before_(dependencies(program)),
        ends_(earliest_ends(program, before_)),
        rewriter_(std::move(program)),
        target_(target),
        taken_(rewriter_.size()) {}

  Program run() && {
    for (int entry = 0; entry < rewriter_.size(); ++entry) {
      if (taken_[entry] || !rewriter_[entry].loop) continue;
      if (const int64_t rows = rows_from(entry); rows > 0) grow(entry, rows);
    }
    return settle(std::move(rewriter_), choices_, target_);
  }

 private:
  // Those of its matmul, or of one whose left factor it makes. Otherwise 0.
  int64_t rows_from(int entry) const {
    const Loop& own = *rewriter_[entry].loop;
    if (own.matmul() != nullptr) return own.rows();
    for (const Instruction& effect : own.effects) {
      if (effect.op != Op::store) continue;
      for (const int user : rewriter_.conflicts({effect.view, true}, entry, entry + window)) {
        const std::optional<Loop>& loop = rewriter_[user].loop;
        if (loop && loop->matmul() != nullptr && coalesced(loop->left().view) == effect.view) {
          return loop->rows();
        }
      }
    }
    return 0;
  }

  bool is_ready_for(int entry, const std::vector<int>& members) const {
    double start = 0;
    for (const int earlier : before_[members[0]]) start = std::max(start, ends_[earlier]);
    return std::ranges::all_of(before_[entry], [&](int earlier) {
      return ends_[earlier] <= start + most_delay || std::ranges::count(members, earlier) > 0;
    });
  }

  void grow(int first, int64_t rows) {
    std::vector<int> members;
    std::vector<Loop> stages;
    fusion::TouchSet of_members;
    fusion::TouchSet of_followers;
    const int end = std::min(first + window, rewriter_.size());
    for (int entry = first; entry < end && members.size() < most_loops; ++entry) {
      const fusion::Entry& next = rewriter_[entry];
      if (next.node.fence) break;
      const bool too_late = of_followers.conflicts_with(next);
      if (entry > first && !too_late && !of_members.conflicts_with(next)) continue;
      const std::optional<Loop> stage =
          too_late || taken_[entry] ? std::nullopt : as_stage(next.loop, rows);
      const auto keeps = [&](const Loop& earlier) { return keeps_to_its_rows(earlier, *stage); };
      if (stage && std::ranges::all_of(stages, keeps) &&
          (entry == first || is_ready_for(entry, members))) {
        members.push_back(entry);
        stages.push_back(*stage);
        of_members.add(next);
      } else if (entry == first) {
        return;
      } else {
        of_followers.add(next);
      }
    }
    const auto multiplies = [](const Loop& stage) { return stage.matmul() != nullptr; };
    if (members.size() > 1 && std::ranges::any_of(stages, multiplies)) propose(members, stages);
  }

  void propose(const std::vector<int>& members, const std::vector<Loop>& stages) {
    std::vector<Shaped> all;
    for (const int rows : {16, 32}) {
      for (int cluster = 1; cluster <= target_.most_cluster; cluster *= 2) {
        if (std::optional<Shaped> chain = shaped(stages, rows, cluster))
          all.push_back(std::move(*chain));
      }
    }
    if (all.empty()) return;
    std::ranges::stable_sort(all, {}, &Shaped::microseconds);
    all.resize(std::min(all.size(), most_shapes_timed));
    double apart = -launch_microseconds;
    for (const int entry : members) {
      apart += launch_microseconds + estimate(*rewriter_[entry].loop);
      taken_[entry] = true;
    }
    Choice& choice = choices_.emplace_back(Choice{members, {}, all[0].microseconds < apart});
    for (const Shaped& chain : all)
      choice.candidates.push_back(make_candidate(rewriter_, members, chain.loops));
  }

  std::vector<std::vector<int>> before_;
  std::vector<double> ends_;
  Rewriter rewriter_;
  const Target& target_;
  std::vector<bool> taken_;
  std::vector<Choice> choices_;
};

// Joins matmuls and loops whose rows need only the same rows of each other.
Program form_chains(Program program, const PassOptions& options) {
  if (options.keep_scopes || !loops::mentions(program, Op::factor)) return program;
  return Chainer(std::move(program), options.target).run();
}

const RegisterPass chains_pass("chains", form_chains);

}  // namespace
}  // namespace stepgraph
