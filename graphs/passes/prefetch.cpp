// Puts other work between a collective on shards and the calls that wait for it. The collectives
// keep their order, so each rank may do this by its own shapes and memory.
//
//   gather(a) use(a) gather(b) use(b)    becomes    gather(a) gather(b) use(a) use(b)
#include <algorithm>
#include <numeric>
#include <set>

#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/collectives.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

class Prefetcher {
 public:
  explicit Prefetcher(const Program& program)
      : program_(program),
        before_(dependencies(program)),
        accesses_(mapped(program.nodes, accesses)),
        order_(index_range(0, std::ssize(program.nodes))) {}

  // The peak may grow by one gather and one scatter, which are under way while a block is used.
  std::vector<int> run(const std::vector<int>& gathers, const std::vector<int>& scatters,
                       int64_t room) && {
    limit_ = std::min(room, std::ranges::max(live_bytes()) + largest(gathers) + largest(scatters));
    for (const int scatter : scatters) delay_results(scatter);
    for (const int gather : gathers) hoist(gather);
    return std::move(order_);
  }

 private:
  // Adds up temporaries, each once.
  struct Tally {
    std::set<int> buffers;
    int64_t bytes = 0;
  };

  void count(int node, bool only_written, Tally& tally) const {
    for (const auto [buffer, writes] : accesses_[node]) {
      if (program_.is_temporary(buffer) && (writes || !only_written) &&
          tally.buffers.insert(buffer).second)
        tally.bytes += program_.buffers[buffer].bytes;
    }
  }

  int64_t largest(const std::vector<int>& nodes) const {
    int64_t most = 0;
    for (const int node : nodes) {
      Tally tally;
      count(node, false, tally);
      most = std::max(most, tally.bytes);
    }
    return most;
  }

  // By place in the order.
  std::vector<int64_t> live_bytes() const {
    const auto end = static_cast<int>(order_.size());
    std::vector<std::pair<int, int>> lives(program_.buffers.size(), {end, end});
    for (int place = 0; place < end; ++place) {
      for (const Access& access : accesses_[order_[place]])
        lives[access.buffer] = {std::min(lives[access.buffer].first, place), place + 1};
    }
    for (const View& output : program_.outputs) lives[output.buffer].second = end;
    std::vector<int64_t> live(end + 1);
    for (int buffer = 0; buffer < std::ssize(lives); ++buffer) {
      if (!program_.is_temporary(buffer)) continue;
      live[lives[buffer].first] += program_.buffers[buffer].bytes;
      live[lives[buffer].second] -= program_.buffers[buffer].bytes;
    }
    std::partial_sum(live.begin(), live.end(), live.begin());
    return live;
  }

  // Moves it up, with the calls that prepare it.
  void hoist(int gather) {
    const std::vector<int64_t> live = live_bytes();
    const auto last = std::ranges::find(order_, gather);
    std::set<int> needed{gather};
    Tally carried;
    auto first = std::next(last);
    for (; first != order_.begin(); --first) {
      const int index = *std::prev(first);
      const Node& node = program_.nodes[index];
      if (index != gather && (node.effect == Effect::collective || node.fence)) break;
      if (needed.contains(index)) {
        needed.insert(before_[index].begin(), before_[index].end());
        count(index, true, carried);
      } else if (live[std::prev(first) - order_.begin()] + carried.bytes > limit_) {
        break;
      }
    }
    std::stable_partition(first, std::next(last),
                          [&](int index) { return needed.contains(index); });
  }

  // Moves the calls that take its results down, past gathers but no other collective.
  void delay_results(int scatter) {
    const std::vector<int64_t> live = live_bytes();
    const auto first = std::next(std::ranges::find(order_, scatter));
    std::set<int> waiting;
    Tally held;
    count(scatter, false, held);
    auto last = first;
    for (; last != order_.end(); ++last) {
      const Node& node = program_.nodes[*last];
      const bool is_collective = node.effect == Effect::collective;
      const bool waits = std::ranges::any_of(before_[*last], [&](int earlier) {
        return waiting.contains(earlier) || (earlier == scatter && !is_collective);
      });
      if (node.fence || (is_collective && (waits || !is_gather(node)))) break;
      if (waits) {
        waiting.insert(*last);
        count(*last, false, held);
      } else if (live[last - order_.begin()] + held.bytes > limit_) {
        break;
      }
    }
    std::stable_partition(first, last, [&](int index) { return !waiting.contains(index); });
  }

  const Program& program_;
  std::vector<std::vector<int>> before_;
  std::vector<std::vector<Access>> accesses_;
  std::vector<int> order_;
  int64_t limit_ = 0;
};

Program prefetch(Program program, const PassOptions& options) {
  std::vector<int> gathers;
  std::vector<int> scatters;
  const auto is_passing = [&](const Access& access) {
    return !access.writes || program.is_temporary(access.buffer);
  };
  for (int index = 0; index < std::ssize(program.nodes); ++index) {
    const Node& node = program.nodes[index];
    if (is_gather(node) && std::ranges::all_of(accesses(node), is_passing))
      gathers.push_back(index);
    if (is_scatter(node)) scatters.push_back(index);
  }
  if (gathers.empty()) return program;
  const std::vector<int> order =
      Prefetcher(program).run(gathers, scatters, options.room.value_or(INT64_MAX));
  program.nodes = mapped(order, [&](int index) { return std::move(program.nodes[index]); });
  return program;
}

const RegisterPass prefetch_pass("prefetch", prefetch);

}  // namespace
}  // namespace stepgraph
