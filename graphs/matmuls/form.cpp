#include <algorithm>

#include "stepgraph/graphs/matmuls/multiplication.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using own_calls::Matmul;
using own_calls::view_at;

constexpr size_t most_tiles_timed = 3;
constexpr double sure_microseconds = 4;  // an estimate up to which a tile wins without timing

// Only timing can tell whether a GPU's float64 tensor cores are fast.
bool is_candidate(const Node& node, const Target& target) {
  return node.op == Matmul::op && !node.fence &&
         (target.time || view_at(node, Matmul::out).dtype != DType::f32 ||
          Multiplication::of_matmul(node).tf32);
}

// No kernel that may still run has written it, so it can be loaded before those end.
bool is_settled(const Rewriter& rewriter, int buffer, int entry) {
  return rewriter.buffer(buffer).role == Buffer::Role::outside &&
         std::ranges::none_of(rewriter.users(buffer), [&](int user) {
           return user < entry && rewriter.writes(user, buffer);
         });
}

Loop as_loop(const Rewriter& rewriter, int entry) {
  Loop loop = Multiplication::of_matmul(rewriter[entry].node).loop();
  loop.early = is_settled(rewriter, loop.right().view.buffer, entry);
  return loop;
}

void add_candidates(const Rewriter& rewriter, Choice& choice, const std::vector<int>& entries,
                    const std::vector<Tiled>& tiled) {
  for (size_t i = 0; i < std::min(tiled.size(), most_tiles_timed); ++i) {
    choice.candidates.push_back(make_candidate(rewriter, entries, {tiled[i].loop}));
  }
}

// The first loop that loads the result and can run with it.
void add_epilogue(const Rewriter& rewriter, Choice& choice, const Loop& alone,
                  std::vector<bool>& taken, bool keep_scopes) {
  const int entry = choice.entries[0];
  const View& out = alone.effects[0].view;
  for (const int user : rewriter.conflicts({out, true}, entry, entry + window)) {
    if (taken[user] || !may_be_epilogue(rewriter, entry, user, keep_scopes) ||
        !can_join(rewriter, {entry, user}))
      continue;
    const std::optional<Loop> both =
        fusion::merged(rewriter, entry, alone, user, rewriter[user].loop.value());
    if (!both || both->matmul() == nullptr) continue;
    const std::vector<Tiled> tiled = tilings(*both);
    if (tiled.empty()) continue;
    taken[user] = true;
    choice.entries.push_back(user);
    add_candidates(rewriter, choice, choice.entries, tiled);
    return;
  }
}

// Makes a loop of each matmul that is faster so, with the loop that takes its result.
Program form_matmuls(Program program, const PassOptions& options) {
  const auto suits = [&](const Node& node) { return is_candidate(node, options.target); };
  if (std::ranges::none_of(program.nodes, suits)) return program;
  Rewriter rewriter(std::move(program));
  std::vector<bool> taken(rewriter.size());
  std::vector<Choice> choices;
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    if (!suits(rewriter[entry].node)) continue;
    const Loop alone = as_loop(rewriter, entry);
    const std::vector<Tiled> plain = is_sound(alone) ? tilings(alone) : std::vector<Tiled>();
    if (plain.empty()) continue;
    Choice choice{.entries = {entry}, .likely = plain[0].microseconds <= sure_microseconds};
    add_epilogue(rewriter, choice, alone, taken, options.keep_scopes);
    add_candidates(rewriter, choice, {entry}, plain);
    choices.push_back(std::move(choice));
  }
  return settle(std::move(rewriter), choices, options.target);
}

const RegisterPass products_pass("products", form_matmuls);

}  // namespace
}  // namespace stepgraph
