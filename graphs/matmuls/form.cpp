#include <algorithm>

#include "stepgraph/graphs/fusion/merge.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/matmuls/matmuls.h"
#include "stepgraph/graphs/matmuls/tiles.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/support/environment.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using own_calls::Matmul;
using own_calls::view_at;

constexpr size_t most_tiles_timed = 3;
constexpr double sure_microseconds = 4;  // an estimate up to which a tile wins without timing

bool uses_tf32(const Node& call) {
  return view_at(call, Matmul::out).dtype == DType::f32 && call.math.tf32_matmul &&
         is_tf32_allowed();
}

// Only timing can tell whether a GPU's float64 tensor cores are fast.
bool is_candidate(const Node& node, const Target& target) {
  return node.op == Matmul::op && !node.fence &&
         (target.time || view_at(node, Matmul::out).dtype != DType::f32 || uses_tf32(node));
}

// No kernel that may still run has written it, so it can be loaded before those end.
bool is_settled(const Rewriter& rewriter, int buffer, int entry) {
  return rewriter.buffer(buffer).role == Buffer::Role::outside &&
         std::ranges::none_of(rewriter.users(buffer), [&](int user) {
           return user < entry && rewriter.writes(user, buffer);
         });
}

Loop as_loop(const Rewriter& rewriter, int entry) {
  const Node& call = rewriter[entry].node;
  const View& out = view_at(call, Matmul::out);
  lower::Builder builder(out.sizes,
                         out.sizes.size() == 2 ? std::vector{0, 1} : std::vector{0, 1, 2},
                         out.sizes.back());
  lower::Value value =
      builder.matmul(view_at(call, Matmul::left), view_at(call, Matmul::right), uses_tf32(call));
  if (const View* bias = call.arguments[Matmul::bias].get<View>())
    value = value + builder.load(*bias);
  if (*call.arguments[Matmul::relu].get<bool>())
    value = lower::apply(Op::maximum, {value, value.like(0)});
  builder.store(out, value);
  Loop loop = builder.loop();
  loop.early = is_settled(rewriter, loop.right().view.buffer, entry);
  return loop;
}

class Former {
 public:
  Former(Program program, const Target& target, bool keep_scopes)
      : rewriter_(std::move(program)),
        target_(target),
        keep_scopes_(keep_scopes),
        taken_(rewriter_.size()) {}

  Program run() && {
    for (int entry = 0; entry < rewriter_.size(); ++entry) {
      if (is_candidate(rewriter_[entry].node, target_)) propose(entry);
    }
    return settle(std::move(rewriter_), choices_, target_);
  }

 private:
  void propose(int entry) {
    const Loop alone = as_loop(rewriter_, entry);
    const std::vector<Tiled> plain = is_sound(alone) ? tilings(alone) : std::vector<Tiled>();
    if (plain.empty()) return;
    Choice choice{.entries = {entry}, .likely = plain[0].microseconds <= sure_microseconds};
    add_epilogue(choice, alone);
    add_candidates(choice, {entry}, plain);
    choices_.push_back(std::move(choice));
  }

  void add_candidates(Choice& choice, const std::vector<int>& entries,
                      const std::vector<Tiled>& tiled) const {
    for (size_t i = 0; i < std::min(tiled.size(), most_tiles_timed); ++i) {
      choice.candidates.push_back(make_candidate(rewriter_, entries, {tiled[i].loop}));
    }
  }

  // The first loop that loads the result and can run with it.
  void add_epilogue(Choice& choice, const Loop& alone) {
    const int entry = choice.entries[0];
    const View& out = alone.effects[0].view;
    for (const int user : rewriter_.conflicts({out, true}, entry, entry + window)) {
      const std::optional<Loop>& later = rewriter_[user].loop;
      if (!later || taken_[user] || !can_time(*later) || !can_join(rewriter_, {entry, user}) ||
          (keep_scopes_ && !fusion::same_scope(rewriter_[entry].node, rewriter_[user].node))) {
        continue;
      }
      const std::optional<Loop> both = fusion::merged(rewriter_, entry, alone, user, *later);
      if (!both || both->matmul() == nullptr) continue;
      const std::vector<Tiled> tiled = tilings(*both);
      if (tiled.empty()) continue;
      taken_[user] = true;
      choice.entries.push_back(user);
      add_candidates(choice, choice.entries, tiled);
      return;
    }
  }

  Rewriter rewriter_;
  const Target& target_;
  bool keep_scopes_;
  std::vector<bool> taken_;
  std::vector<Choice> choices_;
};

}  // namespace

Program form_matmuls(Program program, const Target& target, bool keep_scopes) {
  const auto suits = [&](const Node& node) { return is_candidate(node, target); };
  if (std::ranges::none_of(program.nodes, suits)) return program;
  return Former(std::move(program), target, keep_scopes).run();
}

const RegisterPass products_pass("products", [](Program p, const PassOptions& options) {
  return form_matmuls(std::move(p), options.target, options.keep_scopes);
});

}  // namespace stepgraph
