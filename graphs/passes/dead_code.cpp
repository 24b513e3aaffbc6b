#include <algorithm>
#include <ranges>

#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph {
namespace {

// Removes calls whose results nothing uses.
Program remove_dead_code(Program program) {
  std::vector<bool> needed(program.buffers.size());
  for (int id = 0; id < std::ssize(needed); ++id) needed[id] = !program.is_temporary(id);
  for (const View& output : program.outputs) needed[output.buffer] = true;

  std::vector<Node> kept;
  for (Node& node : std::views::reverse(program.nodes)) {
    const bool live = node.effect != Effect::none ||
                      std::ranges::any_of(accesses(node), [&](const Access& access) {
                        return access.writes && needed[access.buffer];
                      });
    if (!live) continue;
    // A write may cover only part of a buffer, so what came before it is needed too.
    for_each_view(node.arguments, [&](const View& view) { needed[view.buffer] = true; });
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  program.nodes = std::move(kept);
  return program;
}

const RegisterPass dead_code_pass("dead-code", remove_dead_code);

}  // namespace
}  // namespace stepgraph
