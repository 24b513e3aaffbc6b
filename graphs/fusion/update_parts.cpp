#include "stepgraph/graphs/fusion/update_parts.h"

#include <algorithm>

#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph::fusion {

using own_calls::list_at;
using own_calls::Update;

bool is_unconditional_update(const Node& node) {
  return node.op == Update::op && node.arguments[Update::factor].get<View>() == nullptr &&
         node.arguments[Update::gates].get<View>() == nullptr;
}

int64_t row_of(const Node& update, size_t parameter) {
  const Argument::List& rows = list_at(update, Update::rows);
  return rows.empty() ? static_cast<int64_t>(parameter) : *rows[parameter].get<int64_t>();
}

Node part_of(const Node& update, const std::vector<size_t>& chosen) {
  Node part{.op = update.op, .math = update.math, .scope = update.scope, .source = update.source};
  part.arguments.resize(update.arguments.size());
  part.arguments[Update::coefficients] = update.arguments[Update::coefficients];
  part.arguments[Update::rule] = update.arguments[Update::rule];
  const size_t count = list_at(update, Update::parameters).size();
  for (const size_t place :
       {Update::parameters, Update::gradients, Update::moments, Update::copies}) {
    const Argument::List& all = list_at(update, place);
    const size_t each = all.size() / count;
    Argument::List some;
    for (const size_t i : chosen) {
      for (size_t m = 0; m < each; ++m) some.push_back(all[i * each + m]);
    }
    part.arguments[place] = {std::move(some)};
  }
  Argument::List rows;
  for (const size_t i : chosen) rows.push_back({row_of(update, i)});
  part.arguments[Update::rows] = {std::move(rows)};
  return part;
}

int ready_after(const Rewriter& rewriter, const Node& node, int entry, int but) {
  int ready = -1;
  for_each_view(node.arguments, [&](const View& view) {
    if (view.buffer != but)
      ready = std::max(ready, rewriter.last_conflict({view, view.written}, entry));
  });
  return ready;
}

int advance_of(const Rewriter& rewriter, const Node& update) {
  return *rewriter.users(own_calls::view_at(update, Update::coefficients).buffer).begin();
}

bool may_skip(const Node& advance) {
  return advance.op != own_calls::advance_op || advance.arguments.back().get<View>() != nullptr;
}

bool has_collectives(const Program& program) {
  return std::ranges::count(program.nodes, Effect::collective, &Node::effect) > 0;
}

Program spliced(Program program, Splice splice) {
  for (int entry = 0; Node& node : std::exchange(program.nodes, {})) {
    if (!splice.replaced.contains(entry)) program.nodes.push_back(std::move(node));
    std::ranges::move(splice.insertions[entry++], std::back_inserter(program.nodes));
  }
  return program;
}

}  // namespace stepgraph::fusion
