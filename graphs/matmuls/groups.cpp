#include <algorithm>
#include <map>

#include "stepgraph/graphs/loops/chain.h"
#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/graphs/loops/tiling.h"
#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

using namespace matmuls;

constexpr size_t most_members = 32;

// A bias's gradient is a sum over rows that lie side by side, and suits a block of any size.
bool can_share(const Loop& loop) {
  return can_time(loop) && !is_staged(loop) &&
         (loop.matmul() != nullptr || (loop.tile.rows == 0 && tile(loop).transposed));
}

double work_of(const Loop& loop) {
  if (loop.matmul() == nullptr) return 0;
  return static_cast<double>(loop.elements * loop.left().view.sizes.back());
}

// Each matmul takes the tile that comes at this place in its own order. The longest start first.
std::optional<std::vector<Loop>> tiled(std::vector<Loop> loops, int warps, size_t place) {
  double work = 0;
  for (const Loop& loop : loops) work += work_of(loop);
  for (Loop& loop : loops) {
    if (loop.matmul() == nullptr) continue;
    const std::vector<Tiled> all = tilings(loop, {.warps = warps, .crowd = work / work_of(loop)});
    if (all.empty()) return std::nullopt;
    loop = all[std::min(place, all.size() - 1)].loop;
  }
  std::ranges::stable_sort(loops, std::greater(), work_of);
  return lay_out(loops).fits() ? std::optional(std::move(loops)) : std::nullopt;
}

Choice choice_of_group(const Rewriter& rewriter, const std::vector<int>& members) {
  const std::vector<Loop> loops = mapped(members, [&](int entry) { return *rewriter[entry].loop; });
  Choice choice{members};
  if (members.size() < 2 || std::ranges::max(loops, {}, work_of).matmul() == nullptr) return choice;
  for (const auto& [warps, place] : {std::pair(8, 0), {8, 1}, {4, 0}, {16, 0}}) {
    if (const auto group = tiled(loops, warps, place))
      choice.candidates.push_back(make_candidate(rewriter, members, *group));
  }
  return choice;
}

// Launches matmuls that wait for the same call, and are needed by the same, together.
// Loops with the same last predecessor and first successor lose nothing by running together.
Program group_matmuls(Program program, const PassOptions& options) {
  if (options.keep_scopes || !loops::mentions(program, Op::factor)) return program;
  const std::vector<std::vector<int>> before = dependencies(program);
  const std::vector<double> ends = earliest_ends(program, before);
  std::vector<int> successors(before.size(), -1);
  for (auto node = static_cast<int>(before.size()); node-- > 0;) {
    for (const int earlier : before[node]) successors[earlier] = node;
  }
  const std::vector<View> outputs = program.outputs;
  Rewriter rewriter(std::move(program));

  std::map<std::pair<int, int>, std::vector<std::vector<int>>> groups;
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    const auto is_written = [&](const View& output) {
      return rewriter.writes(entry, output.buffer);
    };
    if (!rewriter[entry].loop || !can_share(*rewriter[entry].loop) ||
        std::ranges::any_of(outputs, is_written)) {
      continue;
    }
    const auto last = std::ranges::max_element(before[entry], {}, [&](int n) { return ends[n]; });
    auto& alike = groups[{last == before[entry].end() ? -1 : *last, successors[entry]}];
    if (alike.empty() || alike.back().size() == most_members) alike.emplace_back();
    alike.back().push_back(entry);
  }
  std::vector<Choice> choices;
  for (const auto& [key, alike] : groups) {
    for (const std::vector<int>& members : alike) {
      if (Choice choice = choice_of_group(rewriter, members); !choice.candidates.empty())
        choices.push_back(std::move(choice));
    }
  }
  return settle(std::move(rewriter), choices, options.target);
}

const RegisterPass group_products_pass("group-products", group_matmuls);

}  // namespace
}  // namespace stepgraph
