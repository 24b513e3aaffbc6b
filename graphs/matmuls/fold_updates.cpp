// An update becomes a loop for each parameter, which merges into the loop that makes its gradient.
// That saves a kernel only if all of them do, so otherwise the update stays as it is.
#include <algorithm>
#include <map>

#include "stepgraph/graphs/fusion/update_parts.h"
#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/graphs/lower/update_rule.h"
#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using lower::Value;
using own_calls::list_at;
using own_calls::Update;

constexpr size_t most_tiles_timed_with_update = 2;
constexpr int64_t few_elements = 1 << 14;

// All of a parameter's tensors lie in memory as it does.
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
  const View row =
      narrowed(own_calls::view_at(update, Update::coefficients), 0, fusion::row_of(update, i), 1);
  std::array<Value, device::Coefficients<double>::count> coefficients;
  for (int64_t place = 0; Value& coefficient : coefficients)
    coefficient = b.load(coalesced(narrowed(row, 1, place++, 1))).to(DType::f32);
  Value weight = b.load(weights);
  const Value gradient = b.load(flat(Update::gradients, i));
  std::array<Value, device::most_moments> kept;
  for (size_t m = 0; m < moments; ++m) kept.at(m) = b.load(flat(Update::moments, i * moments + m));

  const formula::Moments<Value> places{kept.data(), &kept[1], &kept[2]};
  UpdateRule::named(*update.arguments[Update::rule].get<std::string>())
      .update(coefficients.data(), &gradient, &weight, places.data(), 1);

  for (size_t m = 0; m < moments; ++m) b.store(flat(Update::moments, i * moments + m), kept.at(m));
  b.store(weights, weight);
  const Argument::List& copies = list_at(update, Update::copies);
  if (!copies.empty() && copies[i].get<View>() != nullptr) b.store(flat(Update::copies, i), weight);
  Loop loop = b.loop();
  loop.prune();
  return loop;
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
  // A large update runs well beside other calls, so there timing decides.
  choice.optional = is_staged(*made);
  choice.likely = !choice.optional;
  std::vector all{Tiled{*both}};
  if (both->matmul() != nullptr)
    all = is_staged(*made) ? staged_tilings(*both, most_tiles_timed_with_update) : tilings(*both);
  all.resize(std::min(all.size(), most_tiles_timed_with_update));
  for (const Tiled& tiled : all)
    choice.candidates.push_back(make_candidate(rewriter, choice.entries, {tiled.loop}));
  return choice;
}

// The updates whose gradients all come from single loops, and are matmuls or else small.
std::set<int> candidates(const Program& program, bool staged) {
  std::map<int, const Node*> writers;
  std::set<int> found;
  for (int index = 0; index < std::ssize(program.nodes); ++index) {
    const Node& node = program.nodes[index];
    if (fusion::is_unconditional_update(node) && !node.fence) {
      const Node* advance = writers[own_calls::view_at(node, Update::coefficients).buffer];
      bool all = advance != nullptr && !fusion::may_skip(*advance);
      bool multiplies = false;
      bool has_staged = false;
      int64_t elements = 0;
      for (const Argument& gradient : list_at(node, Update::gradients)) {
        const Node* writer = writers[gradient.get<View>()->buffer];
        const std::optional<Loop> loop =
            writer != nullptr ? loops::single_loop(*writer) : std::nullopt;
        all = all && loop && gradient.get<View>()->dtype != DType::f64;
        elements += gradient.get<View>()->numel();
        multiplies = multiplies || (loop && loop->matmul() != nullptr);
        has_staged = has_staged || (loop && is_staged(*loop));
      }
      if (all && has_staged == staged && (multiplies || elements <= few_elements))
        found.insert(index);
    }
    for (const Access& access : accesses(node)) {
      if (access.writes) writers[access.buffer] = &node;
    }
  }
  return found;
}

// Lets the loops that make an update's gradients do that update.
Program fold_updates(Program program, const PassOptions& options, bool staged) {
  if (options.keep_scopes || fusion::has_collectives(program) ||
      !loops::mentions(program, Op::factor))
    return program;
  for (std::set<int> updates = candidates(program, staged); !updates.empty();) {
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
    if (updates.size() == count) return settle(std::move(rewriter), choices, options.target);
  }
  return program;
}

PassFunction folding(bool staged) {
  return [=](Program program, const PassOptions& options) {
    return fold_updates(std::move(program), options, staged);
  };
}

const RegisterPass fold_updates_pass("fold-updates", folding(false));
const RegisterPass fold_large_updates_pass("fold-large-updates", folding(true));

}  // namespace
}  // namespace stepgraph
