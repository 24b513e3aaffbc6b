#include <algorithm>
#include <set>

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/lower/rules.h"
#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph {
namespace {

// The loops have to write each buffer that the call did, since a lifetime may start there.
bool writes_all(const std::vector<loops::Loop>& made, const Node& node, const Program& program) {
  std::set<int> written;
  for (const loops::Loop& loop : made) {
    for (const loops::Instruction& effect : loop.effects) {
      if (has_view(effect.op)) written.insert(effect.view.buffer);
    }
  }
  return !made.empty() && std::ranges::all_of(accesses(node), [&](const Access& access) {
    return !access.writes || written.contains(access.buffer) ||
           program.buffers[access.buffer].bytes == 0;
  });
}

// Arithmetic in one floating type with an `out` tensor, as the call that would return that tensor.
// DistributedDataParallel fills its buckets so.
std::optional<Node> without_out(const Node& call) {
  static const std::set<std::string> arithmetic{"aten::add.out", "aten::sub.out", "aten::mul.out",
                                                "aten::div.out"};
  if (!arithmetic.contains(call.op)) return std::nullopt;
  Node node = call;
  const View* out = node.arguments.back().get<View>();
  const View* first = node.arguments[0].get<View>();
  const View* second = node.arguments[1].get<View>();
  if (out == nullptr || first == nullptr || !loops::is_floating(out->dtype) ||
      first->dtype != out->dtype || first->sizes != out->sizes ||
      (second != nullptr && second->dtype != out->dtype))
    return std::nullopt;
  node.op.replace(node.op.find('.'), std::string::npos, ".Tensor");
  node.results = {*out};
  node.results[0]->written = false;
  node.arguments.pop_back();
  return node;
}

// Writes each ATen call that a rule covers as loops, one to a call.
Program lower_to_loops(Program program, const PassOptions& options) {
  for (Node& node : std::exchange(program.nodes, {})) {
    const std::vector<loops::Loop> made = lower::loops_for(node, program, options.target.is_cpu);
    for (const loops::Loop& loop : made) {
      program.nodes.push_back(loops::make_call({loop}, node));
      program.nodes.back().fence = node.fence && &loop == &made.back();
    }
    if (made.empty()) program.nodes.push_back(std::move(node));
  }
  return program;
}

const RegisterPass loops_pass("loops", lower_to_loops);

}  // namespace

std::vector<loops::Loop> lower::loops_for(const Node& node, Program& program, bool on_cpu) {
  const Rule* rule = rule_for(node);
  if (rule == nullptr) {
    const std::optional<Node> plain = without_out(node);
    return plain ? loops_for(*plain, program, on_cpu) : std::vector<loops::Loop>();
  }
  const size_t buffers = program.buffers.size();
  try {
    Site site(node, program, on_cpu);
    (*rule)(site);
    std::vector<loops::Loop> made = site.finish();
    need(writes_all(made, node, program));
    return made;
  } catch (const Declined&) {
    program.buffers.resize(buffers);
    return {};
  }
}

}  // namespace stepgraph
