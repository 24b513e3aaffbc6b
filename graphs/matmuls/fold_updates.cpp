// An update becomes a loop for each parameter, which merges into the loop that makes its gradient.
// That saves a kernel only if all of them do, so otherwise the update stays as it is.
#include <algorithm>
#include <cstddef>
#include <map>

#include "stepgraph/graphs/fusion/merge.h"
#include "stepgraph/graphs/fusion/update_parts.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/matmuls/matmuls.h"
#include "stepgraph/graphs/matmuls/tiles.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/kernels/device/update_rules.cuh"

namespace stepgraph {
namespace {

using namespace matmuls;
using lower::Value;
using own_calls::list_at;
using own_calls::Update;
using Factors = device::Coefficients<double>;

constexpr size_t most_tiles_timed_with_update = 2;
constexpr int64_t few_elements = 1 << 14;

// What device::update_element does. All of a parameter's tensors lie in memory as it does.
Loop update_loop(const Node& update, size_t i) {
  const auto flat = [&](size_t place, size_t index) {
    View view = *list_at(update, place)[index].get<View>();
    view.sizes = {view.numel()};
    view.strides = {1};
    return view;
  };
  const View weights = flat(Update::parameters, i);
  const size_t moments =
      list_at(update, Update::moments).size() / list_at(update, Update::parameters).size();
  lower::Builder b(weights);
  const auto factor = [&](size_t offset) {
    const View own =
        narrowed(own_calls::view_at(update, Update::coefficients), 0, fusion::row_of(update, i), 1);
    return b.load(coalesced(narrowed(own, 1, static_cast<int64_t>(offset / sizeof(double)), 1)))
        .to(DType::f32);
  };
  const auto is_set = [](Value value) { return lower::apply(Op::ne, {value, value.like(0)}); };
  const auto moment = [&](size_t m) { return flat(Update::moments, i * moments + m); };

  const Value weight = b.load(weights);
  const Value l2 = factor(offsetof(Factors, l2));
  Value gradient = b.load(flat(Update::gradients, i)) * factor(offsetof(Factors, sign));
  gradient = where(is_set(l2), add_product(gradient, l2, weight), gradient);
  Value direction = gradient;
  if (moments >= device::momentum_sgd) {
    const Value first = add_product(factor(offsetof(Factors, take1)) * gradient,
                                    factor(offsetof(Factors, keep1)), b.load(moment(0)));
    b.store(moment(0), first);
    const Value lookahead = factor(offsetof(Factors, lookahead));
    direction = moments >= device::adam
                    ? first
                    : where(is_set(lookahead), add_product(gradient, lookahead, first), first);
  }
  if (moments >= device::adam) {
    Value second = add_product(factor(offsetof(Factors, take2)) * gradient * gradient,
                               factor(offsetof(Factors, keep2)), b.load(moment(1)));
    b.store(moment(1), second);
    if (moments == device::amsgrad) {
      second = lower::apply(Op::maximum, {b.load(moment(2)), second});
      b.store(moment(2), second);
    }
    direction =
        direction / add_product(factor(offsetof(Factors, eps)), lower::apply(Op::sqrt, {second}),
                                factor(offsetof(Factors, unbias2)));
  }
  const Value next = add_product(weight * factor(offsetof(Factors, shrink)),
                                 -factor(offsetof(Factors, rate)), direction);
  b.store(weights, next);
  const Argument::List& copies = list_at(update, Update::copies);
  if (!copies.empty() && copies[i].get<View>() != nullptr) b.store(flat(Update::copies, i), next);
  return b.loop();
}

// A loop of an update, and the gradient that it takes.
struct Part {
  int entry = 0;
  int update = 0;
  int gradient = 0;
};

Rewriter with_loops_for(Program program, const std::set<int>& updates, std::vector<Part>& parts) {
  std::vector<Node> nodes = std::exchange(program.nodes, {});
  for (int index = 0; index < std::ssize(nodes); ++index) {
    if (!updates.contains(index)) {
      program.nodes.push_back(std::move(nodes[index]));
      continue;
    }
    const Argument::List& gradients = list_at(nodes[index], Update::gradients);
    for (size_t i = 0; i < gradients.size(); ++i) {
      parts.push_back(
          {static_cast<int>(program.nodes.size()), index, gradients[i].get<View>()->buffer});
      program.nodes.push_back(loops::make_call({update_loop(nodes[index], i)}, nodes[index]));
    }
  }
  return Rewriter(std::move(program));
}

// No candidates if it cannot merge.
Choice choice_of(const Rewriter& rewriter, const Part& part) {
  const int maker = *rewriter.users(part.gradient).begin();
  Choice choice{.entries = {maker, part.entry}, .optional = false};
  const std::optional<Loop>& made = rewriter[maker].loop;
  if (!rewriter.is_private(part.gradient) || rewriter.users(part.gradient).size() != 2 || !made ||
      !can_time(*made) || !can_join(rewriter, choice.entries)) {
    return choice;
  }
  const std::optional<Loop> both =
      fusion::merged(rewriter, maker, *made, part.entry, *rewriter[part.entry].loop);
  if (!both) return choice;
  std::vector<Tiled> all = both->matmul() != nullptr ? tilings(*both) : std::vector{Tiled{*both}};
  all.resize(std::min(all.size(), most_tiles_timed_with_update));
  for (const Tiled& tiled : all)
    choice.candidates.push_back(make_candidate(rewriter, choice.entries, {tiled.loop}));
  return choice;
}

// The updates whose gradients all come from single loops, and are matmuls or else small.
std::set<int> candidates(const Program& program) {
  std::map<int, const Node*> writers;
  std::set<int> found;
  for (int index = 0; index < std::ssize(program.nodes); ++index) {
    const Node& node = program.nodes[index];
    if (fusion::is_unconditional_update(node) && !node.fence) {
      const Node* advance = writers[own_calls::view_at(node, Update::coefficients).buffer];
      bool all = advance != nullptr && !fusion::may_skip(*advance);
      bool multiplies = false;
      int64_t elements = 0;
      for (const Argument& gradient : list_at(node, Update::gradients)) {
        const Node* writer = writers[gradient.get<View>()->buffer];
        const std::optional<Loop> loop =
            writer != nullptr ? loops::single_loop(*writer) : std::nullopt;
        all = all && loop && gradient.get<View>()->dtype != DType::f64;
        elements += gradient.get<View>()->numel();
        multiplies = multiplies || (loop && loop->matmul() != nullptr);
      }
      if (all && (multiplies || elements <= few_elements)) found.insert(index);
    }
    for (const Access& access : accesses(node)) {
      if (access.writes) writers[access.buffer] = &node;
    }
  }
  return found;
}

}  // namespace

Program fold_updates(Program program, const Target& target) {
  if (fusion::has_collectives(program) || !loops::mentions(program, Op::factor)) return program;
  for (std::set<int> updates = candidates(program); !updates.empty();) {
    std::vector<Part> parts;
    Rewriter rewriter = with_loops_for(program, updates, parts);
    const size_t count = updates.size();
    std::vector<Choice> choices;
    std::set<int> makers;
    for (const Part& part : parts) {
      const Choice& choice = choices.emplace_back(choice_of(rewriter, part));
      if (choice.candidates.empty() || !makers.insert(choice.entries[0]).second)
        updates.erase(part.update);
    }
    if (updates.size() == count) return settle(std::move(rewriter), choices, target);
  }
  return program;
}

const RegisterPass fold_updates_pass("fold-updates", [](Program p, const PassOptions& options) {
  return options.keep_scopes ? p : fold_updates(std::move(p), options.target);
});

}  // namespace stepgraph
