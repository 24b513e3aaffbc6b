#include "stepgraph/graphs/fusion/lifetimes.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "stepgraph/graphs/plan/cost.h"
#include "stepgraph/graphs/plan/heap.h"

namespace stepgraph::fusion {

class Lifetimes::Repeater {
 public:
  Repeater(const Lifetimes& all, const std::vector<bool>& dropped, int turn)
      : all_(all), dropped_(dropped), turn_(turn), again_(dropped.size(), -1) {
    trial_.originals = index_range(0, std::ssize(dropped));
  }

  std::optional<Trial> run() && {
    for (now_ = 0; now_ < std::ssize(all_.accesses_); ++now_) {
      Call call{now_};
      for (const auto [buffer, writes] : all_.accesses_[now_]) {
        if (!all_.program_.is_temporary(buffer)) continue;
        const bool is_gone = now_ > turn_ && dropped_[buffer];
        if (is_gone && !make_again(buffer, 0)) return std::nullopt;
        call.buffers.emplace_back(buffer, is_gone ? again_[buffer] : buffer);
      }
      trial_.calls.push_back(std::move(call));
    }
    count_live_bytes();
    return std::move(trial_);
  }

 private:
  static constexpr int deepest = 256;

  bool is_written_between(int buffer, int after, int before) const {
    const std::vector<int>& writers = all_.writers_[buffer];
    const auto next = std::ranges::upper_bound(writers, after);
    return next != writers.end() && *next < before;
  }

  // One that is gone and cannot be made again as that call saw it stays alive instead.
  bool is_made_again(int buffer, int reader) const {
    if (!all_.program_.is_temporary(buffer) || all_.group_of_[buffer] < 0) return false;
    const Group& group = all_.groups_[all_.group_of_[buffer]];
    const bool is_gone = all_.users_[buffer].back() <= turn_ && !all_.is_pinned_[buffer];
    return (dropped_[buffer] || is_gone) && group.can_repeat && group.nodes.back() < reader;
  }

  bool make_again(int wanted, int depth) {
    if (again_[wanted] >= 0) return true;
    const int own = all_.group_of_[wanted];
    const Group& group = all_.groups_[own];
    for (const int node : group.nodes) {
      for (const auto [buffer, writes] : all_.repeat_accesses_[node]) {
        if (all_.group_of_[buffer] == own) continue;
        if (is_made_again(buffer, node) ? depth == deepest || !make_again(buffer, depth + 1)
                                        : is_written_between(buffer, node, now_)) {
          return false;
        }
      }
    }
    for (const int buffer : group.buffers) {
      again_[buffer] = static_cast<int>(trial_.originals.size());
      trial_.originals.push_back(buffer);
    }
    for (const int node : group.nodes) {
      Call& call = trial_.calls.emplace_back(Call{node, true});
      for (const auto [buffer, writes] : all_.repeat_accesses_[node]) {
        if (!all_.program_.is_temporary(buffer)) continue;
        const bool is_new = all_.group_of_[buffer] == own || is_made_again(buffer, node);
        call.buffers.emplace_back(buffer, is_new ? again_[buffer] : buffer);
      }
      trial_.repeated_microseconds += all_.microseconds_[node];
    }
    return true;
  }

  void count_live_bytes() {
    const size_t calls = trial_.calls.size();
    std::vector<std::pair<size_t, size_t>> spans(trial_.originals.size(), {calls, 0});
    for (size_t i = 0; i < calls; ++i) {
      for (const auto& [own, used] : trial_.calls[i].buffers)
        spans[used] = {std::min(spans[used].first, i), i + 1};
    }
    for (const View& output : all_.program_.outputs) spans[output.buffer].second = calls;
    std::vector<int64_t> changes(calls + 1);
    for (size_t buffer = 0; buffer < spans.size(); ++buffer) {
      if (spans[buffer].first == calls) continue;
      const int64_t bytes = aligned(all_.program_.buffers[trial_.originals[buffer]].bytes);
      changes[spans[buffer].first] += bytes;
      changes[spans[buffer].second] -= bytes;
    }
    std::partial_sum(changes.begin(), changes.end() - 1, std::back_inserter(trial_.live));
  }

  const Lifetimes& all_;
  const std::vector<bool>& dropped_;
  int turn_;
  int now_ = 0;
  std::vector<int> again_;  // by buffer: the one that has its values again
  Trial trial_;
};

int64_t Lifetimes::Trial::peak() const {
  return live.empty() ? 0 : std::ranges::max(live);
}

double Lifetimes::Trial::excess(int64_t limit) const {
  double sum = 0;
  for (size_t i = 0; i < calls.size(); ++i)
    sum += calls[i].is_repeat ? 0 : static_cast<double>(std::max<int64_t>(live[i] - limit, 0));
  return sum;
}

Lifetimes::Lifetimes(const Program& program, const std::vector<std::optional<Node>>& repeats)
    : program_(program),
      writers_(program.buffers.size()),
      users_(program.buffers.size()),
      is_pinned_(program.buffers.size()),
      group_of_(program.buffers.size(), -1) {
  constexpr size_t most_in_a_group = 16;
  for (const View& output : program.outputs) is_pinned_[output.buffer] = true;
  for (const int buffer : program.joins | std::views::join) is_pinned_[buffer] = true;
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    for (const auto [buffer, writes] : accesses_.emplace_back(accesses(program.nodes[node]))) {
      users_[buffer].push_back(node);
      if (writes) writers_[buffer].push_back(node);
    }
    repeat_accesses_.push_back(repeats[node] ? accesses(*repeats[node]) : std::vector<Access>());
    microseconds_.push_back(repeats[node] ? estimate_microseconds(*repeats[node]) : 0);
  }

  for (int first = 0; first < std::ssize(program.buffers); ++first) {
    if (!program.is_temporary(first) || group_of_[first] >= 0 || writers_[first].empty()) continue;
    group_of_[first] = static_cast<int>(groups_.size());
    Group& group = groups_.emplace_back(Group{.buffers = {first}});
    for (size_t i = 0; i < group.buffers.size(); ++i) {
      for (const int node : writers_[group.buffers[i]]) {
        group.nodes.push_back(node);
        for (const auto [buffer, writes] : accesses_[node]) {
          if (!writes || !program.is_temporary(buffer) || group_of_[buffer] >= 0) continue;
          group_of_[buffer] = group_of_[first];
          group.buffers.push_back(buffer);
        }
      }
    }
    std::ranges::sort(group.nodes);
    group.nodes.erase(std::unique(group.nodes.begin(), group.nodes.end()), group.nodes.end());
    group.can_repeat =
        group.nodes.size() <= most_in_a_group &&
        std::ranges::all_of(group.nodes, [&](int node) { return repeats[node].has_value(); });
  }
}

std::vector<int> Lifetimes::waiting_at(int turn) const {
  std::vector<int> waiting;
  for (const Group& group : groups_) {
    if (!group.can_repeat || group.nodes.back() >= turn) continue;
    std::ranges::copy_if(group.buffers, std::back_inserter(waiting), [&](int buffer) {
      const std::vector<int>& users = users_[buffer];
      return !is_pinned_[buffer] && users.back() > turn && !std::ranges::binary_search(users, turn);
    });
  }
  return waiting;
}

Lifetimes Lifetimes::with_checkpoints(int count, int turn) const {
  const auto last_use = [&](int buffer) {
    return *--std::ranges::upper_bound(users_[buffer], turn);
  };
  std::vector<int> made;                   // before the turn
  std::vector<int64_t> passing(turn + 2);  // bytes, just before each node
  for (int buffer = 0; buffer < std::ssize(users_); ++buffer) {
    if (group_of_[buffer] < 0 || users_[buffer].front() >= turn) continue;
    made.push_back(buffer);
    passing[users_[buffer].front() + 1] += program_.buffers[buffer].bytes;
    passing[last_use(buffer) + 1] -= program_.buffers[buffer].bytes;
  }
  std::partial_sum(passing.begin(), passing.end(), passing.begin());
  Lifetimes result = *this;
  for (int64_t i = 0; i < count; ++i) {
    const auto middle = [&](int64_t part) {
      return passing.begin() + turn * (2 * part + 1) / (2 * count + 2);
    };
    const auto cut = std::min_element(middle(i), middle(i + 1)) - passing.begin();
    for (const int buffer : made) {
      if (users_[buffer].front() < cut && last_use(buffer) >= cut) result.is_pinned_[buffer] = true;
    }
  }
  return result;
}

std::optional<Lifetimes::Trial> Lifetimes::with(const std::vector<bool>& dropped, int turn) const {
  return Repeater(*this, dropped, turn).run();
}

}  // namespace stepgraph::fusion
