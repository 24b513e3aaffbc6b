#include "stepgraph/trainer/layers/order_graph.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace stepgraph::layers {
namespace {

using Part = OrderGraph::Part;

// A part has three vertices. Its own calls and those of the layers inside lie between start and
// end.
constexpr int part_vertices = 3;
constexpr int layer_vertices = 2 * part_vertices;

int start(Part part) {
  return (part.layer * layer_vertices) + (part.backward ? part_vertices : 0);
}

int work(Part part) {
  return start(part) + 1;
}

int end(Part part) {
  return start(part) + 2;
}

}  // namespace

int OrderGraph::add_layer(std::string name, int outer) {
  const int layer = static_cast<int>(names_.size());
  names_.push_back(std::move(name));
  edges_.resize(edges_.size() + layer_vertices);
  for (const bool backward : {false, true}) {
    const Part part{layer, backward};
    connect(start(part), work(part));
    connect(work(part), end(part));
    if (outer < 0) continue;
    connect(start({outer, backward}), start(part));
    connect(end(part), end({outer, backward}));
  }
  connect(work({layer}), work({layer, true}));
  return layer;
}

void OrderGraph::add_flow(int producer, int consumer) {
  if (producer < 0) return;
  connect(work({producer}), work({consumer}));
  connect(work({consumer, true}), work({producer, true}));
}

Part OrderGraph::bucket(int64_t index, int loss) {
  const auto [found, is_new] = buckets_.try_emplace(index);
  if (!is_new) return {found->second};
  found->second = add_layer(fmt::format("bucket.{}", index), -1);
  const Part part{found->second};
  connect(work({loss, true}), start(part));
  if (found != buckets_.begin()) connect(end({std::prev(found)->second}), start(part));
  if (std::next(found) != buckets_.end()) connect(end(part), start({std::next(found)->second}));
  return part;
}

void OrderGraph::add_order(Part later, Part earlier, const Location& where) {
  connect(end(earlier), start(later), static_cast<int>(orders_.size()));
  orders_.push_back(where);
}

void OrderGraph::check() const {
  if (orders_.empty()) return;
  enum class Mark : uint8_t { unseen, on_path, done };
  std::vector<Mark> marks(edges_.size());
  std::vector<size_t> next_edge(edges_.size());
  std::vector<Edge> path;
  for (int root = 0; root < std::ssize(edges_); ++root) {
    if (marks[root] == Mark::unseen) path.push_back({root});
    while (!path.empty()) {
      const int vertex = path.back().to;
      if (next_edge[vertex] == edges_[vertex].size()) {
        marks[vertex] = Mark::done;
        path.pop_back();
        continue;
      }
      marks[vertex] = Mark::on_path;
      const Edge edge = edges_[vertex][next_edge[vertex]++];
      if (marks[edge.to] == Mark::on_path) {
        const auto first = std::ranges::find(path, edge.to, &Edge::to);
        *first = edge;
        report({first, path.end()});
      }
      if (marks[edge.to] == Mark::unseen) path.push_back(edge);
    }
  }
}

void OrderGraph::report(std::vector<Edge> cycle) const {
  std::ranges::rotate(cycle, std::ranges::max_element(cycle, {}, &Edge::order));
  std::vector<std::string> names;
  for (const Edge& edge : cycle) {
    std::string name = names_[edge.to / layer_vertices];
    if (name.empty()) continue;
    if (edge.to % layer_vertices >= part_vertices) name += ".backward";
    if (names.empty() || names.back() != name) names.push_back(std::move(name));
  }
  if (names.size() == 1 || names.back() != names.front()) names.push_back(names.front());
  constexpr int shown_at_each_end = 6;
  if (std::ssize(names) > (2 * shown_at_each_end) + 1) {
    *names.erase(names.begin() + shown_at_each_end, names.end() - shown_at_each_end - 1) = "...";
  }
  throw InputError(orders_[cycle[0].order],
                   fmt::format("this makes a cycle, where each must end before the next starts: "
                               "{}. Remove an `after` from it.",
                               fmt::join(names, " -> ")));
}

}  // namespace stepgraph::layers
