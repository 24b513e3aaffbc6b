#include "stepgraph/graphs/plan/plan.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/support/scope.h"
#include "stepgraph/support/text.h"

namespace stepgraph {
namespace {

std::string origin_of(const Node& node) {
  if (!node.backward) return node.scope;
  return node.scope.empty() ? "backward" : node.scope + ".backward";
}

// The first tensor that a node makes or changes.
std::string result_of(const Node& node) {
  const View* first = nullptr;
  for (const auto& result : node.results) {
    if (result && first == nullptr) first = &*result;
  }
  for_each_view(node.arguments, [&](const View& view) {
    if (view.written && first == nullptr) first = &view;
  });
  return first == nullptr ? "" : std::string(name_of(first->dtype)) + format_shape(first->sizes);
}

std::string dot_escaped(const std::string& text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += c == '\n' ? ' ' : c;
  }
  return escaped;
}

}  // namespace

std::vector<BucketSummary> buckets_of(const Program& program) {
  std::vector<BucketSummary> buckets;
  for (int index = 0; index < std::ssize(program.nodes); ++index) {
    const Node& node = program.nodes[index];
    if (node.effect != Effect::collective || !within_scope(node.scope, own_calls::bucket_scope))
      continue;
    BucketSummary& bucket = buckets.emplace_back(BucketSummary{node.scope, index});
    for_each_view(node.arguments, [&](const View& view) {
      ++bucket.tensors;
      bucket.bytes += view.bytes();
    });
  }
  return buckets;
}

int64_t bytes_of(const Program& program, Buffer::Role role) {
  int64_t bytes = 0;
  for (const Buffer& buffer : program.buffers) bytes += buffer.role == role ? buffer.bytes : 0;
  return bytes;
}

std::string describe(const Plan& plan) {
  const auto& [program, schedule, memory] = plan;
  constexpr std::string_view row = "  {:>5}  {:<8} {:<38} {:<24} {:<28} {}";
  std::string text = fmt::format("Nodes: {}\n", program.nodes.size());
  const auto add_row = [&](const auto&... cells) {
    text += fmt::format(fmt::runtime(row), cells...);
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  };
  add_row("node", "stream", "call", "writes", "from", "waits for");
  for (size_t index = 0; index < program.nodes.size(); ++index) {
    const Node& node = program.nodes[index];
    add_row(index, schedule.streams[schedule.stream_of[index]].name, node.title(), result_of(node),
            origin_of(node), fmt::format("{}", fmt::join(schedule.waits[index], " ")));
  }

  text += fmt::format("\nStreams: {}\n", schedule.streams.size());
  for (int index = 0; index < std::ssize(schedule.streams); ++index) {
    const NamedStream& stream = schedule.streams[index];
    text += fmt::format("  {:<10} {:<6} priority {:>6} nodes\n", stream.name,
                        name_of(stream.priority), std::ranges::count(schedule.stream_of, index));
  }
  for (const std::string& note : schedule.notes) text += "  note: " + note + "\n";
  if (!schedule.trials.empty()) text += fmt::format("\nCandidates: {}\n", schedule.trials.size());
  for (const auto& [name, microseconds, chosen] : schedule.trials) {
    text += fmt::format("  {:>12.1f} us  {}{}\n", microseconds, name, chosen ? "  (chosen)" : "");
  }

  const std::vector<BucketSummary> buckets = buckets_of(program);
  text += fmt::format("\nBuckets: {}\n", buckets.size());
  for (const BucketSummary& bucket : buckets) {
    text += fmt::format("  {:<10} {:>10} in {} tensors, at node {}\n", bucket.name,
                        format_bytes(bucket.bytes), bucket.tensors, bucket.node);
  }

  text += fmt::format("\nMemory\n  weights and state {:>10}\n  inputs            {:>10}\n",
                      format_bytes(bytes_of(program, Buffer::Role::outside)),
                      format_bytes(bytes_of(program, Buffer::Role::input)));
  text +=
      fmt::format("  temporaries       {:>10}  ({} without reuse)\n  workspaces        {:>10}\n",
                  format_bytes(memory.bytes(value_region)), format_bytes(memory.unshared_bytes),
                  format_bytes(memory.bytes(workspace_region)));
  return text;
}

std::string to_dot(const Plan& plan) {
  constexpr int colours = 12;
  const Schedule& schedule = plan.schedule;
  std::string text =
      "digraph plan {\n  node [shape=box, style=filled, colorscheme=set312, fontname=Helvetica];\n";
  std::vector<int> tails(schedule.streams.size(), -1);
  for (int index = 0; index < std::ssize(plan.program.nodes); ++index) {
    const Node& node = plan.program.nodes[index];
    const int stream = schedule.stream_of[index];
    text += fmt::format("  n{} [label=\"{} {}\\n{}\\non {}\", fillcolor={}];\n", index,
                        dot_escaped(node.title()), result_of(node), dot_escaped(origin_of(node)),
                        dot_escaped(schedule.streams[stream].name), stream % colours + 1);
    if (tails[stream] >= 0) text += fmt::format("  n{} -> n{} [weight=4];\n", tails[stream], index);
    for (const int waited : schedule.waits[index]) {
      text += fmt::format("  n{} -> n{} [style=dashed];\n", waited, index);
    }
    tails[stream] = index;
  }
  return text + "}\n";
}

}  // namespace stepgraph
