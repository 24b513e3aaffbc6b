#include "stepgraph/graphs/lower/lower.h"

#include <algorithm>
#include <set>

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/lower/rules.h"
#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph {
namespace {

const lower::Rule* rule_for(const Node& node) {
  const lower::Rules& rules = lower::registered_rules();
  constexpr std::string_view prefix = "aten::";
  if (!node.op.starts_with(prefix) || node.effect != Effect::none || node.draw) return nullptr;
  std::string name = node.op.substr(prefix.size());
  const size_t end = std::min(name.find('.'), name.size());
  if (name[end - 1] == '_') name.erase(end - 1, 1);
  const auto found = rules.find(name);
  return found == rules.end() ? nullptr : &found->second;
}

// The loops have to write each buffer that the call did, since a lifetime may start there.
bool writes_all(const lower::Site& site, const Program& program) {
  std::set<int> written;
  for (const loops::Loop& loop : site.emitted()) {
    for (const loops::Instruction& effect : loop.effects) {
      if (has_view(effect.op)) written.insert(effect.view.buffer);
    }
  }
  return !site.emitted().empty() &&
         std::ranges::all_of(accesses(site.node()), [&](const Access& access) {
           return !access.writes || written.contains(access.buffer) ||
                  program.buffers[access.buffer].bytes == 0;
         });
}

std::optional<lower::Site> try_lowering(const Node& node, const Program& program,
                                        const Target& target) {
  const lower::Rule* rule = rule_for(node);
  if (rule == nullptr) return std::nullopt;
  lower::Site site(node, static_cast<int>(program.buffers.size()), target.is_cpu);
  try {
    (*rule)(site);
  } catch (const lower::Declined&) {
    return std::nullopt;
  }
  return writes_all(site, program) ? std::optional(std::move(site)) : std::nullopt;
}

}  // namespace

bool has_lowering(const Node& node) {
  return rule_for(node) != nullptr;
}

Program lower_to_loops(Program program, const Target& target) {
  std::vector<Node> nodes;
  for (Node& node : program.nodes) {
    const std::optional<lower::Site> site = try_lowering(node, program, target);
    if (!site) {
      nodes.push_back(std::move(node));
      continue;
    }
    std::ranges::copy(site->temporaries(), std::back_inserter(program.buffers));
    for (const loops::Loop& loop : site->emitted()) {
      nodes.push_back(loops::make_call({loop}, node));
      nodes.back().fence = node.fence && &loop == &site->emitted().back();
    }
  }
  program.nodes = std::move(nodes);
  return program;
}

const RegisterPass loops_pass("loops", [](Program p, const PassOptions& options) {
  return lower_to_loops(std::move(p), options.target);
});

}  // namespace stepgraph
