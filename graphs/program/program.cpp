#include "stepgraph/graphs/program/program.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "stepgraph/graphs/program/loop.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

struct Stretch {
  int node = 0;
  int64_t start = INT64_MAX;  // in bytes
  int64_t end = 0;
};

// The part of an outside buffer that a loop stays within, such as one gradient's in a bucket.
std::optional<Stretch> stretch_of(const Program& program, int node, int buffer) {
  const Node& call = program.nodes[node];
  if (call.op != loops::loops_op || program.buffers[buffer].role != Buffer::Role::outside)
    return std::nullopt;
  Stretch stretch{node};
  for_each_view(call.arguments, [&](const View& view) {
    if (view.buffer != buffer) return;
    stretch.start = std::min(stretch.start, view.offset * size_of(view.dtype));
    stretch.end = std::max(stretch.end, view.extent());
  });
  const bool is_whole = stretch.start == 0 && stretch.end == program.buffers[buffer].bytes;
  return is_whole ? std::nullopt : std::optional(stretch);
}

template <typename Arguments, typename Visit>
void visit_views(Arguments& arguments, const Visit& visit) {
  for (auto& argument : arguments) {
    if (auto* view = std::get_if<View>(&argument.value)) visit(*view);
    if (auto* list = std::get_if<Argument::List>(&argument.value)) visit_views(*list, visit);
  }
}

}  // namespace

int64_t View::numel() const {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

int64_t View::extent() const {
  if (numel() == 0) return 0;
  int64_t last = offset;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  return (last + 1) * size_of(dtype);
}

std::vector<int64_t> contiguous_strides(const std::vector<int64_t>& sizes) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) {
    strides[i - 2] = strides[i - 1] * std::max<int64_t>(sizes[i - 1], 1);
  }
  return strides;
}

std::string Node::label() const {
  std::string name = parts.empty() ? op : "";
  for (const std::string& part : parts) name += (name.empty() ? "" : " with ") + part;
  const std::string place = source.empty() ? "" : " at " + source;
  if (scope.empty()) return name + (backward ? " in backward" : "") + place;
  return name + (backward ? " in the backward of \"" : " in \"") + scope + "\"" + place;
}

std::string Node::title() const {
  std::string name = parts.empty() ? op : "";
  for (const std::string& part : parts) {
    const size_t start = part.rfind(':') + 1;
    name += (name.empty() ? "" : "+") + part.substr(start, part.find('.') - start);
  }
  return name;
}

void Node::take_in(const Node& other) {
  for (const std::string& part : other.parts.empty() ? std::vector{other.op} : other.parts) {
    if (std::ranges::find(parts, part) == parts.end()) parts.push_back(part);
  }
}

View Program::add_temporary(DType dtype, const std::vector<int64_t>& sizes) {
  View view{static_cast<int>(buffers.size()), dtype, sizes, contiguous_strides(sizes)};
  buffers.push_back({.bytes = view.bytes()});
  return view;
}

std::vector<int> index_range(int64_t first, int64_t end) {
  std::vector<int> numbers(end - first);
  std::iota(numbers.begin(), numbers.end(), static_cast<int>(first));
  return numbers;
}

void for_each_view(const std::vector<Argument>& arguments,
                   const std::function<void(const View&)>& visit) {
  visit_views(arguments, visit);
}

void change_each_view(std::vector<Argument>& arguments, const std::function<void(View&)>& change) {
  visit_views(arguments, change);
}

std::vector<Access> accesses(const Node& node) {
  std::map<int, bool> writes;
  visit_views(node.arguments, [&](const View& view) { writes[view.buffer] |= view.written; });
  for (const auto& result : node.results) {
    if (result) writes[result->buffer] = true;
  }
  return mapped(writes, [](const auto& entry) { return Access{entry.first, entry.second}; });
}

std::vector<std::vector<int>> dependencies(const Program& program, bool chains_collectives) {
  struct Users {
    int writer = -1;
    std::vector<int> readers;    // since that write
    std::vector<Stretch> parts;  // that have been written since
  };
  std::vector<Users> users(program.buffers.size());
  std::map<Effect, int> last_with_effect;
  int last_fence = -1;
  std::vector<std::vector<int>> all(program.nodes.size());

  for (int index = 0; index < std::ssize(program.nodes); ++index) {
    const Node& node = program.nodes[index];
    std::vector<int>& before = all[index];
    for (const Access& access : accesses(node)) {
      if (program.buffers[access.buffer].bytes == 0) continue;
      Users& user = users[access.buffer];
      if (user.writer >= 0) before.push_back(user.writer);
      const std::optional<Stretch> own =
          access.writes ? stretch_of(program, index, access.buffer) : std::nullopt;
      for (const Stretch& part : user.parts) {
        if (!own || (own->start < part.end && part.start < own->end)) before.push_back(part.node);
      }
      if (access.writes) before.insert(before.end(), user.readers.begin(), user.readers.end());
      if (own) {
        user.parts.push_back(*own);
      } else if (access.writes) {
        user = {.writer = index};
      } else {
        user.readers.push_back(index);
      }
    }
    if (node.effect != Effect::none && (chains_collectives || node.effect != Effect::collective)) {
      const auto [last, first] = last_with_effect.try_emplace(node.effect, index);
      if (!first) before.push_back(last->second);
      last->second = index;
    }
    if (last_fence >= 0) before.push_back(last_fence);
    if (node.fence) last_fence = index;
    std::ranges::sort(before);
    before.erase(std::unique(before.begin(), before.end()), before.end());
  }
  return all;
}

}  // namespace stepgraph
