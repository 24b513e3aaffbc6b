// On Hopper, makes one staged kernel of a large matmul and the loops that take its result.
#include <algorithm>

#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/graphs/matmuls/moments.h"
#include "stepgraph/graphs/matmuls/multiplication.h"
#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph {
namespace {

using namespace matmuls;

constexpr size_t most_epilogues = 2;
constexpr size_t most_staged_tiles = 3;  // with all of those, and one fewer with fewer
// Alone, a longer 16-bit matmul or one of FP8 is faster as cuBLASLt's.
constexpr double longest_alone_microseconds = 12;

// A matmul with the loops that it has taken in.
struct Fused {
  std::vector<int> entries;
  Loop loop;
  std::function<void(Rewriter&)> follow_up;
};

class Stager {
 public:
  Stager(Program program, bool keep_scopes)
      : rewriter_(std::move(program)), keep_scopes_(keep_scopes), taken_(rewriter_.size()) {}

  Program run(const Target& target) && {
    for (int entry = 0; entry < rewriter_.size(); ++entry) {
      const std::optional<Loop>& own = rewriter_[entry].loop;
      if (own && own->matmul() != nullptr) {
        consider(entry, {*own}, {});
      } else if (const auto call = Multiplication::of(rewriter_[entry].node, rewriter_)) {
        std::vector forms{call->loop()};
        if (call->out.sizes.back() % 2 == 0) forms.push_back(call->loop(2));
        consider(entry, forms, call->preparations);
      }
    }
    return settle(std::move(rewriter_), choices_, target);
  }

 private:
  std::optional<Fused> with(const Fused& before, int user) const {
    if (taken_[user] || !may_be_epilogue(rewriter_, before.entries[0], user, keep_scopes_))
      return std::nullopt;
    Fused after{.entries = before.entries, .follow_up = before.follow_up};
    after.entries.push_back(user);
    const auto merged_with = [&](const Loop& loop) {
      return fusion::merged(rewriter_, before.entries.back(), before.loop, user, loop);
    };
    std::optional<Loop> both = merged_with(rewriter_[user].loop.value());
    if (const auto plain =
            both || before.follow_up ? std::nullopt : without_shift(rewriter_, user)) {
      both = merged_with(plain->sums);
      after.follow_up = plain->follow_up;
    }
    if (!both || staged_tilings(*both).empty() || !can_join(rewriter_, after.entries))
      return std::nullopt;
    after.loop = std::move(*both);
    return after;
  }

  // The first later loop that loads a result, and can run with it.
  std::optional<Fused> grown(const Fused& before) const {
    const int last = before.entries.back();
    std::set<int> users;
    for (const Instruction& effect : before.loop.effects) {
      if (effect.op != Op::store) continue;
      for (const int user : rewriter_.conflicts({effect.view, true}, last, last + window)) {
        if (rewriter_.reads(user, effect.view.buffer)) users.insert(user);
      }
    }
    for (const int user : users) {
      if (std::optional<Fused> after = with(before, user)) return after;
    }
    return std::nullopt;
  }

  bool may_win_alone(int entry, const Tiled& best) const {
    const std::optional<Loop>& own = rewriter_[entry].loop;
    if (own) return !loops::is_staged(*own);
    const loops::Product product(best.loop);
    return product.windows || product.offsets != nullptr || product.left->type == DType::f32 ||
           (best.microseconds <= longest_alone_microseconds && !is_fp8(product.left->type));
  }

  // `forms` are loops that do the same as the entry.
  void consider(int entry, const std::vector<Loop>& forms,
                const std::vector<Preparation>& preparations) {
    const std::vector<Tiled> alone =
        is_sound(forms[0]) ? staged_tilings(forms[0]) : std::vector<Tiled>();
    if (alone.empty()) return;
    std::vector<Fused> ways;
    for (const Loop& form : forms) {
      if (!ways.empty()) break;
      for (std::optional<Fused> way = Fused{{entry}, form};
           ways.size() < most_epilogues && (way = grown(*way));)
        ways.insert(ways.begin(), *way);
    }
    if (may_win_alone(entry, alone[0])) ways.push_back({{entry}, forms[0]});
    if (ways.empty()) return;
    // The offsets of groups are 0 on scratch memory, which leaves nothing to time.
    const bool is_grouped = loops::Product(forms[0]).offsets != nullptr;
    Choice choice{.entries = ways[0].entries,
                  .likely = is_grouped || (ways[0].entries.size() > 1 &&
                                           fills_gpu(staged_tilings(ways[0].loop).at(0).loop)),
                  .timed = !is_grouped,
                  .allowance = 1};
    for (const int member : choice.entries) taken_[member] = true;
    for (const Fused& way : ways) {
      const size_t most = most_staged_tiles - (&way == ways.data() ? 0 : 1);
      for (const Tiled& each : staged_tilings(way.loop, most)) {
        Candidate& candidate =
            choice.candidates.emplace_back(make_candidate(rewriter_, way.entries, {each.loop}));
        candidate.preparations = preparations;
        candidate.estimate = each.microseconds;
        candidate.follow_up = way.follow_up;
      }
    }
    choices_.push_back(std::move(choice));
  }

  Rewriter rewriter_;
  bool keep_scopes_;
  std::vector<bool> taken_;
  std::vector<Choice> choices_;
};

Program stage_matmuls(Program program, const PassOptions& options) {
  if (!can_stage_on(options.target)) return program;
  return Stager(std::move(program), options.keep_scopes).run(options.target);
}

const RegisterPass large_products_pass("large-products", stage_matmuls);

}  // namespace
}  // namespace stepgraph
