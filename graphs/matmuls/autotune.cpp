#include "stepgraph/graphs/matmuls/autotune.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <span>

#include "stepgraph/graphs/plan/cost.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph::matmuls {
namespace {

bool holds(const std::vector<int>& entries, int entry) {
  return std::ranges::find(entries, entry) != entries.end();
}

// Of the calls from the first of the entries to the last, those that have to follow one of them.
// Nothing if one of those has to precede another.
std::optional<std::vector<int>> followers(const Rewriter& rewriter, const std::vector<int>& span,
                                          const std::vector<int>& entries) {
  fusion::TouchSet of_entries;
  fusion::TouchSet of_followers;
  std::vector<int> found;
  for (const int entry : span) {
    const bool follows = of_followers.conflicts_with(rewriter[entry]);
    if (rewriter[entry].node.fence || (follows && holds(entries, entry))) return std::nullopt;
    if (holds(entries, entry)) {
      of_entries.add(rewriter[entry]);
    } else if (follows || of_entries.conflicts_with(rewriter[entry])) {
      of_followers.add(rewriter[entry]);
      found.push_back(entry);
    }
  }
  return found;
}

// It may read what its entries do not, and an earlier winner may have put the writer behind them.
bool reads_too_soon(const Rewriter& rewriter, std::span<const int> rest, const Candidate& winner) {
  const int first = std::ranges::min(winner.entries);
  bool found = false;
  for (const int entry : rest) {
    if (entry >= first) continue;
    for_each_view(winner.call.arguments,
                  [&](const View& view) { found = found || rewriter.writes(entry, view.buffer); });
  }
  return found;
}

// `time` goes through the times of the choice's entries, if it is optional, and then its
// candidates'.
const Candidate* fastest(const Choice& choice, std::vector<double>::const_iterator& time) {
  const auto own = time;
  if (choice.optional) time += std::ssize(choice.entries);
  double least = choice.optional ? choice.allowance * std::accumulate(own, time, 0.0) : HUGE_VAL;
  const Candidate* best = nullptr;
  for (const Candidate& candidate : choice.candidates) {
    const auto first = std::exchange(time, time + 1 + std::ssize(candidate.preparations));
    double total = std::accumulate(first, time, -candidate.saving);
    for (int i = 0; choice.optional && i < std::ssize(choice.entries); ++i) {
      if (!holds(candidate.entries, choice.entries[i])) total += own[i];
    }
    if (total >= least) continue;
    least = total;
    best = &candidate;
  }
  return best;
}

// A staged kernel takes about a second to compile, so the entries are timed first.
void drop_hopeless(const Rewriter& rewriter, std::vector<Choice>& choices, const Target& target) {
  constexpr double hopeless = 1.15;
  std::vector<int> entries;
  for (const Choice& choice : choices) {
    if (choice.timed && choice.optional &&
        std::ranges::any_of(choice.candidates, &Candidate::estimate))
      entries.insert(entries.end(), choice.entries.begin(), choice.entries.end());
  }
  if (entries.empty()) return;
  const std::vector<double> times = target.time(
      mapped(entries, [&](int entry) { return rewriter[entry].node; }), rewriter.buffers());
  std::map<int, double> time_of;
  for (size_t i = 0; i < entries.size(); ++i) time_of[entries[i]] = times[i];
  std::erase_if(choices, [&](Choice& choice) {
    std::erase_if(choice.candidates, [&](const Candidate& candidate) {
      double rival = candidate.saving;
      for (const int entry : candidate.entries) rival += time_of[entry];
      return choice.timed && choice.optional && candidate.estimate > hopeless * rival;
    });
    return choice.candidates.empty();
  });
}

}  // namespace

Candidate make_candidate(const Rewriter& rewriter, std::vector<int> entries,
                         const std::vector<Loop>& loops) {
  Node call = loops::make_call(loops, rewriter[entries[0]].node);
  for (const int entry : entries) {
    call.take_in(rewriter[entry].node);
    call.math.tf32_matmul |= rewriter[entry].node.math.tf32_matmul;
  }
  return {std::move(entries), std::move(call)};
}

bool put_in(Rewriter& rewriter, std::vector<int>& order, const Candidate& winner) {
  const auto is_own = [&](int entry) { return holds(winner.entries, entry); };
  const auto first = std::ranges::find_if(order, is_own);
  const auto end = std::find_if(order.rbegin(), order.rend(), is_own).base();
  const std::optional<std::vector<int>> later = followers(rewriter, {first, end}, winner.entries);
  if (!later || reads_too_soon(rewriter, {first, order.end()}, winner)) return false;
  const auto rest = std::stable_partition(
      first, end, [&](int entry) { return !is_own(entry) && !holds(*later, entry); });
  std::stable_partition(rest, end, is_own);
  for (const int entry : winner.entries) rewriter.remove(entry);
  rewriter.replace(winner.entries[0], winner.call);
  for (const auto& [call, after] : winner.preparations) {
    const auto place = std::ranges::find(order, after < 0 ? winner.entries[0] : after);
    order.insert(after < 0 ? place : place + 1, rewriter.add(call));
  }
  if (winner.follow_up) winner.follow_up(rewriter);
  return true;
}

Program settle(Rewriter rewriter, std::vector<Choice> choices, const Target& target) {
  if (target.time) drop_hopeless(rewriter, choices, target);
  std::vector<double> times;
  if (target.time && !choices.empty()) {
    std::vector<Node> calls;
    for (const Choice& choice : choices) {
      if (!choice.timed) continue;
      for (const int entry : choice.entries) {
        if (choice.optional) calls.push_back(rewriter[entry].node);
      }
      for (const Candidate& candidate : choice.candidates) {
        calls.push_back(candidate.call);
        for (const Preparation& each : candidate.preparations) calls.push_back(each.call);
      }
    }
    times = target.time(calls, rewriter.buffers());
  }
  std::vector<int> order = index_range(0, rewriter.size());
  auto time = times.cbegin();
  for (const Choice& choice : choices) {
    const Candidate* likeliest = choice.likely ? choice.candidates.data() : nullptr;
    if (const Candidate* winner = target.time && choice.timed ? fastest(choice, time) : likeliest) {
      put_in(rewriter, order, *winner);
    }
  }
  return std::move(rewriter).finish(order);
}

bool can_join(const Rewriter& rewriter, const std::vector<int>& entries) {
  const auto [first, last] = std::ranges::minmax(entries);
  return followers(rewriter, index_range(first, last + 1), entries).has_value();
}

bool may_be_epilogue(const Rewriter& rewriter, int entry, int user, bool keep_scopes) {
  const std::optional<Loop>& later = rewriter[user].loop;
  return later && later->matmul() == nullptr && can_time(*later) &&
         (!keep_scopes || fusion::same_scope(rewriter[entry].node, rewriter[user].node));
}

bool can_time(const Loop& loop) {
  return std::ranges::all_of(loop.values, [](const Instruction& value) {
    return loops::widened(value.type) != DType::i64 || value.op == Op::load ||
           value.op == Op::factor || value.op == Op::constant || value.op == Op::column;
  });
}

std::vector<double> earliest_ends(const Program& program,
                                  const std::vector<std::vector<int>>& before) {
  std::vector<double> ends;
  ends.reserve(before.size());
  for (size_t node = 0; node < before.size(); ++node) {
    double start = 0;
    for (const int earlier : before[node]) start = std::max(start, ends[earlier]);
    ends.push_back(start + estimate_microseconds(program.nodes[node]));
  }
  return ends;
}

}  // namespace stepgraph::matmuls
