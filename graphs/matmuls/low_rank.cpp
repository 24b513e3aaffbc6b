// LoRA adds a product of little depth to a large one, scaled in forward and masked in backward. On
// Hopper that term moves out of the loop that adds it, into the large matmul's epilogue:
//
//   y = x w, z = h b, f(y + 2 z)   ->   y = x w + 2 (h b), f(y)
#include <algorithm>

#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/matmuls/multiplication.h"
#include "stepgraph/graphs/matmuls/terms.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using own_calls::Matmul;
using own_calls::view_at;

constexpr int64_t most_rank = 64;
constexpr size_t most_low_rank_tiles = 2;
// What the loop is spared for each element: a load, and perhaps a draw.
constexpr double loads_per_microsecond = 2e6;
constexpr double draws_per_microsecond = 1.2e6;

std::vector<int> loads_of(const Loop& loop, int buffer) {
  std::vector<int> loads = index_range(0, std::ssize(loop.values));
  std::erase_if(loads, [&](int value) {
    return !has_view(loop.values[value].op) || loop.values[value].view.buffer != buffer;
  });
  return loads;
}

// A value with all that only it is multiplied by.
int term_of(const Loop& loop, int value) {
  const std::vector<int> uses = uses_of(loop);
  for (int user = value + 1; user < std::ssize(uses) && uses[value] == 1; ++user) {
    const Instruction& next = loop.values[user];
    if (std::ranges::count(next.arguments, value) == 0) continue;
    if ((next.op != Op::mul && next.op != Op::cast) || !loops::is_floating(next.type)) break;
    value = user;
  }
  return value;
}

// Whether a sum with both of these terms is rounded to bf16, as the large matmul's result will be.
bool are_rounded_together(const Loop& loop, int one, int other) {
  constexpr unsigned both = 3;
  std::vector<unsigned> holds(loop.values.size());
  holds[one] = 1;
  holds[other] = 2;
  for (size_t i = 0; i < holds.size(); ++i) {
    const Instruction& value = loop.values[i];
    if (value.op != Op::add && value.op != Op::cast) continue;
    for (const int argument : value.arguments) holds[i] |= holds[argument];
    if (holds[i] == both && value.type == DType::bf16) return true;
  }
  return std::ranges::any_of(loop.effects, [&](const Instruction& effect) {
    return effect.type == DType::bf16 && holds[effect.arguments[0]] == both;
  });
}

// Each of those terms is one of a sum.
Loop without_terms(const Loop& before, int buffer) {
  constexpr int nothing = -1;
  std::set<int> terms;
  for (const int load : loads_of(before, buffer)) terms.insert(term_of(before, load));
  Loop after{.elements = before.elements, .columns = before.columns};
  std::vector<int> numbers;
  for (Instruction value : before.values) {
    for (int& argument : value.arguments) argument = numbers[argument];
    if (terms.contains(static_cast<int>(numbers.size())) ||
        (!value.arguments.empty() && std::ranges::max(value.arguments) == nothing)) {
      numbers.push_back(nothing);
    } else if (std::ranges::count(value.arguments, nothing) > 0) {
      numbers.push_back(after.cast(std::ranges::max(value.arguments), value.type));
    } else {
      numbers.push_back(after.add(std::move(value)));
    }
  }
  after.add_effects(before, numbers);
  after.prune();
  return after;
}

// Two matmuls, and the loop that alone reads both.
struct Adapter {
  const Rewriter& rewriter;
  int large;
  int small;
  int reader;

  const Loop& loop() const { return *rewriter[reader].loop; }
  const View& out_of(int entry) const { return view_at(rewriter[entry].node, Matmul::out); }

  // Whether a value is known where the matmuls are, and has its elements in their order.
  bool can_move(const Instruction& value, int load) const {
    if (loops::is_arithmetic(value.op)) return true;
    return loop().values[load].view == coalesced(readable(out_of(small))) &&
           (value.op == Op::bernoulli ||
            (value.op == Op::load &&
             rewriter.last_conflict({value.view}, reader) < std::min(large, small)));
  }

  static View readable(View view) {
    view.written = false;
    return view;
  }

  std::optional<int> moved(int number, int load, Loop& into) const {
    Instruction value = loop().values[number];
    if (number == load) {
      const auto factor = [&](size_t place) {
        const View& view = view_at(rewriter[small].node, place);
        return into.add({.op = Op::factor, .type = view.dtype, .view = view});
      };
      return into.add({Op::low_rank, value.type, {factor(Matmul::left), factor(Matmul::right)}});
    }
    if (!can_move(value, load)) return std::nullopt;
    for (int& argument : value.arguments) {
      const std::optional<int> own = moved(argument, load, into);
      if (!own) return std::nullopt;
      argument = *own;
    }
    return into.add(std::move(value));
  }

  // Nothing unless each load of the one result has a load of the same elements of the other in its
  // sum, and all those terms are alike.
  std::optional<Loop> joined() const {
    const std::vector<int> sums = sums_of(loop());
    const std::vector<int> small_loads = loads_of(loop(), out_of(small).buffer);
    const std::vector<int> large_loads = loads_of(loop(), out_of(large).buffer);
    if (small_loads.size() != large_loads.size()) return std::nullopt;
    std::optional<Loop> all;
    for (const int load : small_loads) {
      const int term = term_of(loop(), load);
      Instruction partner = loop().values[load];
      partner.view.buffer = out_of(large).buffer;
      const auto is_partner = [&](int other) {
        return loop().values[other] == partner && sums[other] == sums[term] &&
               are_rounded_together(loop(), term, other);
      };
      if (partner.op != Op::load || std::ranges::none_of(large_loads, is_partner))
        return std::nullopt;
      Loop own = Multiplication::of_matmul(rewriter[large].node).loop();
      const lower::Value product{&own, own.effects[0].arguments[0]};
      const std::optional<int> addend = moved(term, load, own);
      if (!addend) return std::nullopt;
      own.effects[0].arguments = {(product.to(partner.type) + lower::Value{&own, *addend}).number};
      if (all && all->values != own.values) return std::nullopt;
      all = std::move(own);
    }
    return all && is_sound(*all) ? all : std::nullopt;
  }
};

// The matmuls whose results only this loop reads. A float16 sum could overflow in another order.
std::vector<int> makers_for(const Rewriter& rewriter, int reader) {
  std::set<int> makers;
  for (const fusion::Touch& touch : rewriter[reader].touches) {
    const int buffer = touch.view.buffer;
    if (buffer < 0) continue;
    const int maker = *rewriter.users(buffer).begin();
    const Node& call = rewriter[maker].node;
    if (call.op != Matmul::op || call.fence || rewriter.users(buffer).size() != 2 ||
        !rewriter.is_private(buffer) || rewriter.writes(reader, buffer))
      continue;
    const View& out = view_at(call, Matmul::out);
    if (out.buffer == buffer && out.dtype == DType::bf16 && touch.view.dtype == out.dtype &&
        out.sizes.size() == 2 && is_plain(out))
      makers.insert(maker);
  }
  return {makers.begin(), makers.end()};
}

std::optional<Choice> choice_of(const Adapter& adapter) {
  const std::vector entries{adapter.large, adapter.small};
  if (adapter.out_of(adapter.large).sizes != adapter.out_of(adapter.small).sizes)
    return std::nullopt;
  const std::optional<Loop> loop = adapter.joined();
  if (!loop || !can_time(*loop) || !can_join(adapter.rewriter, entries)) return std::nullopt;
  const std::vector<Tiled> all = staged_tilings(*loop, most_low_rank_tiles);
  if (all.empty()) return std::nullopt;
  Choice choice{.entries = entries, .likely = fills_gpu(all[0].loop), .allowance = 1};
  for (const Tiled& tiled : all) {
    Candidate& candidate =
        choice.candidates.emplace_back(make_candidate(adapter.rewriter, entries, {tiled.loop}));
    candidate.estimate = tiled.microseconds;
    candidate.saving =
        static_cast<double>(loop->elements) *
        (1 / loads_per_microsecond + (loop->has(Op::bernoulli) ? 1 / draws_per_microsecond : 0));
    candidate.follow_up = [reader = adapter.reader,
                           buffer = adapter.out_of(adapter.small).buffer](Rewriter& edited) {
      edited.replace(reader, without_terms(edited[reader].loop.value(), buffer));
    };
  }
  return choice;
}

Program add_low_rank_in_tiles(Program program, const PassOptions& options) {
  if (options.keep_scopes || !can_stage_on(options.target)) return program;
  Rewriter rewriter(std::move(program));
  const auto is_small = [&](int entry) {
    const Node& call = rewriter[entry].node;
    return view_at(call, Matmul::left).sizes[1] <= most_rank && Matmul::is_bare(call);
  };
  std::vector<Choice> choices;
  for (int reader = 0; reader < rewriter.size(); ++reader) {
    if (!rewriter[reader].loop) continue;
    std::vector<int> larger = makers_for(rewriter, reader);
    std::vector<int> smaller;
    std::ranges::copy_if(larger, std::back_inserter(smaller), is_small);
    std::erase_if(larger, is_small);
    for (const int small : smaller) {
      for (auto large = larger.begin(); large != larger.end(); ++large) {
        std::optional<Choice> choice = choice_of({rewriter, *large, small, reader});
        if (!choice) continue;
        choices.push_back(std::move(*choice));
        larger.erase(large);
        break;
      }
    }
  }
  return settle(std::move(rewriter), choices, options.target);
}

const RegisterPass low_rank_pass("low-rank", add_low_rank_in_tiles);

}  // namespace
}  // namespace stepgraph
