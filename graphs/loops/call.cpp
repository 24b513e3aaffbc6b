#include "stepgraph/graphs/loops/call.h"

#include <algorithm>

#include "stepgraph/support/error.h"

namespace stepgraph::loops {
namespace {

// Null for another kind of call.
const std::vector<Loop>* body_of(const Node& node) {
  return node.op == loops_op ? node.arguments.back().get<LoopBody>()->get() : nullptr;
}

}  // namespace

Node make_call(std::vector<Loop> loops, const Node& origin) {
  Argument::List written;
  Argument::List read;
  for (Loop& loop : loops) {
    loop.change_each_access([&](Instruction& access) {
      access.view.written = is_effect(access.op);
      (is_effect(access.op) ? written : read).push_back({std::exchange(access.view, {})});
    });
  }
  LoopBody body = std::make_shared<const std::vector<Loop>>(std::move(loops));
  Node call{.op = std::string(loops_op),
            .arguments = {{std::move(written)}, {std::move(read)}, {std::move(body)}},
            .scope = origin.scope,
            .backward = origin.backward,
            .fence = origin.fence,
            .source = origin.source};
  call.take_in(origin);
  return call;
}

std::vector<Loop> with_views(std::vector<Loop> body, std::span<const View> written,
                             std::span<const View> read) {
  for (Loop& loop : body) {
    loop.change_each_access([&](Instruction& access) {
      std::span<const View>& left = is_effect(access.op) ? written : read;
      const bool by_element = is_element_access(access.op);
      if (left.empty() || (by_element && left[0].numel() != loop.elements)) {
        throw InputError("A call of loops does not have the views that its instructions take.");
      }
      access.view = by_element ? coalesced(left[0]) : left[0];
      access.view.written = false;
      left = left.subspan(1);
    });
  }
  return body;
}

std::vector<Loop> loops_of(const Node& node) {
  const std::vector<Loop>* body = body_of(node);
  if (body == nullptr) return {};
  std::vector<View> written;
  std::vector<View> read;
  for_each_view(node.arguments,
                [&](const View& view) { (view.written ? written : read).push_back(view); });
  return with_views(*body, written, read);
}

std::optional<Loop> single_loop(const Node& node) {
  const std::vector<Loop>* body = body_of(node);
  if (body == nullptr || body->size() != 1) return std::nullopt;
  return std::move(loops_of(node)[0]);
}

bool any_instruction(const Program& program, const std::function<bool(const Instruction&)>& is) {
  return std::ranges::any_of(program.nodes, [&](const Node& node) {
    const std::vector<Loop>* body = body_of(node);
    return body != nullptr && std::ranges::any_of(*body, [&](const Loop& loop) {
             return std::ranges::any_of(loop.values, is) || std::ranges::any_of(loop.effects, is);
           });
  });
}

bool mentions(const Program& program, Op op) {
  return any_instruction(program, [op](const Instruction& one) { return one.op == op; });
}

}  // namespace stepgraph::loops
