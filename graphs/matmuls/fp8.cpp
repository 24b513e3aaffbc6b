// Multiplies FP8 copies of a matmul's factors, where the user allows that and it is faster:
//
//   matmul_(y, x, w)   becomes   largest = max(abs(x)), in the loop that makes x if it can be
//                                quantize_(x8, x8 by columns, scale, x, largest)
//                                the same for w
//                                scaled_matmul_(y, x8, w8, their scales)
//
// A layer's three matmuls share the copies of its input, its weight and its gradient.
#include <algorithm>
#include <map>

#include "stepgraph/graphs/fusion/update_parts.h"
#include "stepgraph/graphs/loops/quantize.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/matmuls/sharing.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/plan/cost.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using own_calls::Matmul;
using own_calls::view_at;

constexpr Layouts by_rows = 1;
constexpr Layouts by_columns = 2;

View transposed(const View& matrix) {
  return permuted(matrix, {1, 0});
}

bool suits_fp8(const Node& node) {
  if (node.op != Matmul::op || node.fence || node.keeps_precision) return false;
  const auto suits = [&](size_t place) {
    const View& matrix = view_at(node, place);
    return matrix.sizes.size() == 2 && matrix.sizes[0] % loops::fp8_unit == 0 &&
           matrix.sizes[1] % loops::fp8_unit == 0 && is_aligned_matrix(matrix);
  };
  const View& out = view_at(node, Matmul::out);
  return suits(Matmul::out) && suits(Matmul::left) && suits(Matmul::right) &&
         out.strides == contiguous_strides(out.sizes);
}

// Whether each node takes cross-entropy's gradient, with no matmul between. Rounding it costs
// training more than all other rounding does: see docs/performance.md.
std::vector<bool> takers_of_logits_gradient(const Program& program) {
  constexpr std::string_view maker = "aten::_log_softmax_backward_data";
  std::vector<bool> holds(program.buffers.size());
  std::vector<bool> takes;
  for (const Node& node : program.nodes) {
    const std::vector<Access> touched = accesses(node);
    takes.push_back(std::ranges::any_of(touched, [&](Access each) { return holds[each.buffer]; }));
    const bool passes_on = node.op == maker || std::ranges::count(node.parts, maker) > 0 ||
                           (takes.back() && node.op == loops::loops_op);
    for (const Access each : touched) {
      if (passes_on && each.writes) holds[each.buffer] = program.is_temporary(each.buffer);
    }
  }
  return takes;
}

// Float32 matmuls beside 16-bit ones are those that the step has kept out of autocast.
std::vector<int> candidates_in(const Program& program) {
  const auto is_narrow = [](const Node& node) {
    return node.op == Matmul::op && view_at(node, Matmul::out).dtype != DType::f32;
  };
  const bool has_narrow = std::ranges::any_of(program.nodes, is_narrow);
  const std::vector<bool> is_heads = takers_of_logits_gradient(program);
  std::vector<int> found = index_range(0, std::ssize(program.nodes));
  std::erase_if(found, [&](int node) {
    return !suits_fp8(program.nodes[node]) || is_narrow(program.nodes[node]) != has_narrow ||
           is_heads[node];
  });
  return found;
}

// A factor as it lies in memory, between two writes to it, with what FP8 needs of it.
struct Factor {
  View matrix;
  DType format = DType::f8e4m3;
  int writer = -1;
  int first_user = 0;
  View largest;
  View scale;
  View by_rows;
  View by_columns;

  Loop find_largest() const {
    lower::Builder builder(matrix);
    builder.atomic_max(largest, lower::apply(Op::abs, {builder.load(matrix)}));
    return builder.loop();
  }
};

Argument written(View view) {
  view.written = true;
  return {std::move(view)};
}

class Narrower {
 public:
  Narrower(Program program, PassOptions options)
      : rewriter_(std::move(program)), options_(std::move(options)) {}

  Program run(const std::vector<int>& candidates) && {
    const int size = rewriter_.size();
    for (const int entry : candidates) consider(entry);
    const std::vector<bool> taken = choose();
    std::vector<Layouts> wanted(factors_.size());
    for (size_t i = 0; i < entries_.size(); ++i) {
      for (const size_t side : {0, 1}) {
        if (taken[i]) wanted[sharers_[i].matrices.at(side)] |= sharers_[i].layouts.at(side);
      }
    }
    std::vector<bool> has_largest(factors_.size());
    for (size_t i = 0; i < factors_.size(); ++i) {
      const std::optional<Loop> loop = wanted[i] != 0 ? with_largest(factors_[i]) : std::nullopt;
      if (loop) rewriter_.replace(factors_[i].writer, *loop);
      has_largest[i] = loop.has_value();
    }
    std::vector<int> order = clear_largest(wanted);
    std::map<int, std::vector<Node>> calls;  // in place of an entry
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (!taken[i]) continue;
      std::vector<Node>& own = calls[entries_[i]];
      const Node& origin = rewriter_[entries_[i]].node;
      for (const int id : sharers_[i].matrices) {
        const Layouts layouts = std::exchange(wanted[id], 0);
        if (layouts == 0) continue;
        std::ranges::move(preparations(factors_[id], layouts, has_largest[id], origin),
                          std::back_inserter(own));
      }
      std::ranges::move(narrow_matmul(i), std::back_inserter(own));
    }
    for (int entry = 0; entry < size; ++entry) {
      order.push_back(entry);
      if (!calls.contains(entry)) continue;
      rewriter_.remove(entry);
      for (Node& call : calls[entry]) order.push_back(rewriter_.add(std::move(call)));
    }
    return std::move(rewriter_).finish(order);
  }

 private:
  void consider(int entry) {
    Sharer& sharer = sharers_.emplace_back();
    entries_.push_back(entry);
    bool may_be_gradient = true;  // cuBLASLt has no matmul of two in that format
    for (const size_t side : {0, 1}) {
      const View& given = view_at(rewriter_[entry].node, Matmul::left + side);
      const bool lies_by_rows = given.strides[1] == 1;
      const View matrix = lies_by_rows ? given : transposed(given);
      const int writer = rewriter_.last_conflict({matrix}, entry);
      const bool is_gradient = may_be_gradient && writer >= 0 && rewriter_[writer].node.backward;
      may_be_gradient = !is_gradient;
      sharer.matrices.at(side) =
          factor_for({matrix, is_gradient ? DType::f8e5m2 : DType::f8e4m3, writer, entry});
      sharer.layouts.at(side) = lies_by_rows == (side == 0) ? by_rows : by_columns;
    }
  }

  int factor_for(Factor factor) {
    std::vector<int>& known = by_buffer_[factor.matrix.buffer];
    for (const int id : known) {
      const Factor& other = factors_[id];
      if (other.matrix == factor.matrix && other.format == factor.format &&
          other.writer == factor.writer &&
          (!options_.keep_scopes ||
           rewriter_[other.first_user].node.scope == rewriter_[factor.first_user].node.scope))
        return id;
    }
    const std::vector<int64_t>& sizes = factor.matrix.sizes;
    factor.largest = rewriter_.add_temporary(DType::f32, {1});
    factor.scale = rewriter_.add_temporary(DType::f32, {});
    factor.by_rows = rewriter_.add_temporary(factor.format, sizes);
    factor.by_columns = transposed(rewriter_.add_temporary(factor.format, {sizes[1], sizes[0]}));
    factors_.push_back(std::move(factor));
    return known.emplace_back(std::ssize(factors_) - 1);
  }

  // Returns the new entries, which have to come first.
  std::vector<int> clear_largest(const std::vector<Layouts>& wanted) {
    std::vector<int> entries;
    for (size_t next = 0; next < factors_.size();) {
      lower::Builder builder(factors_[next].largest);
      for (; next < factors_.size() && builder.loop().effects.size() < loops::most_operands;
           ++next) {
        if (wanted[next] != 0)
          builder.store(factors_[next].largest, builder.constant(0, DType::f32));
      }
      if (builder.loop().effects.empty()) break;
      Node call = loops::make_call({builder.loop()}, {.scope = rewriter_[0].node.scope});
      call.parts = {"aten::zeros"};
      entries.push_back(rewriter_.add(std::move(call)));
    }
    return entries;
  }

  // The loop that writes the factor, where it can find the largest magnitude too.
  std::optional<Loop> with_largest(const Factor& factor) const {
    if (factor.writer < 0 || !rewriter_[factor.writer].loop) return std::nullopt;
    Loop loop = *rewriter_[factor.writer].loop;
    const bool is_whole = factor.matrix.bytes() == rewriter_.buffer(factor.matrix.buffer).bytes;
    std::optional<lower::Value> largest;
    int64_t found = 0;
    for (const Instruction& effect : loop.effects) {
      if (!has_view(effect.op) || !may_overlap(effect.view, factor.matrix)) continue;
      if (effect.op != Op::store || effect.type != factor.matrix.dtype ||
          (!is_whole && effect.view != coalesced(factor.matrix)))
        return std::nullopt;
      const lower::Value own =
          lower::apply(Op::abs, {lower::Value{&loop, effect.arguments[0]}.to(effect.type)});
      largest = largest ? lower::apply(Op::maximum, {*largest, own}) : own;
      found += distinct_elements(effect.view);
    }
    if (!largest || found != factor.matrix.numel()) return std::nullopt;
    loop.effects.push_back({Op::atomic_max, DType::f32, {largest->number}, 0, factor.largest});
    return loop;
  }

  static std::vector<Node> preparations(const Factor& factor, Layouts layouts, bool has_largest,
                                        const Node& origin) {
    std::vector<Node> calls;
    if (!has_largest)
      calls.emplace_back(loops::make_call({factor.find_largest()}, origin)).parts = {"aten::amax"};
    Node& call = calls.emplace_back(origin);
    call.op = own_calls::Quantize::op;
    call.arguments = {(layouts & by_rows) != 0 ? written(factor.by_rows) : Argument(),
                      (layouts & by_columns) != 0 ? written(factor.by_columns) : Argument(),
                      written(factor.scale),
                      {factor.matrix},
                      {factor.largest}};
    call.parts.clear();
    return calls;
  }

  // A ReLU, and a bias that cuBLASLt does not take, go into a loop after it.
  std::vector<Node> narrow_matmul(size_t index) const {
    const Node& matmul = rewriter_[entries_[index]].node;
    const Sharer& sharer = sharers_[index];
    const auto factor = [&](size_t side) -> auto& { return factors_[sharer.matrices.at(side)]; };
    const auto copy = [&](size_t side) {
      const View& narrow =
          sharer.layouts.at(side) == by_rows ? factor(side).by_rows : factor(side).by_columns;
      return Argument{view_at(matmul, Matmul::left + side).strides[1] == 1 ? narrow
                                                                           : transposed(narrow)};
    };
    const View& out = view_at(matmul, Matmul::out);
    const View* bias = matmul.arguments[Matmul::bias].get<View>();
    const bool takes_bias = bias != nullptr && out.dtype != DType::f32 && bias->offset % 8 == 0;
    const bool relu = *matmul.arguments[Matmul::relu].get<bool>();
    std::vector calls{matmul};
    calls[0].op = own_calls::ScaledMatmul::op;
    calls[0].arguments = {{out},
                          copy(0),
                          copy(1),
                          {factor(0).scale},
                          {factor(1).scale},
                          takes_bias ? Argument{*bias} : Argument(),
                          {!matmul.backward}};
    if (!relu && (bias == nullptr || takes_bias)) return calls;
    lower::Builder builder(out);
    lower::Value value = builder.load(out);
    if (bias != nullptr && !takes_bias) value = value + builder.load(*bias);
    builder.store(out, relu ? lower::apply(Op::maximum, {value, value.like(0)}) : value);
    calls.push_back(loops::make_call({builder.loop()}, matmul));
    return calls;
  }

  std::vector<bool> choose() {
    if (options_.target.is_cpu && !options_.target.time) return std::vector(entries_.size(), true);
    std::vector<CopyCosts> costs(factors_.size());
    std::vector<Node> calls;
    std::vector<std::pair<double*, double>> totals;  // that each call counts in, with its sign
    const auto count = [&](const std::vector<Node>& some, double& total, double sign) {
      calls.insert(calls.end(), some.begin(), some.end());
      totals.resize(calls.size(), {&total, sign});
    };
    for (size_t i = 0; i < entries_.size(); ++i) {
      count({rewriter_[entries_[i]].node}, sharers_[i].gain, 1);
      count(narrow_matmul(i), sharers_[i].gain, -1);
    }
    for (size_t i = 0; i < factors_.size(); ++i) {
      const bool has_largest = with_largest(factors_[i]).has_value();
      const Node& origin = rewriter_[factors_[i].first_user].node;
      for (const Layouts layouts : {by_rows, by_columns, by_rows | by_columns})
        count(preparations(factors_[i], layouts, has_largest, origin), costs[i].at(layouts), 1);
    }
    const std::vector<double> times = options_.target.time
                                          ? options_.target.time(calls, rewriter_.buffers())
                                          : mapped(calls, estimate_microseconds);
    for (size_t i = 0; i < calls.size(); ++i) *totals[i].first += totals[i].second * times[i];
    return choose_sharers(sharers_, costs);
  }

  Rewriter rewriter_;
  PassOptions options_;
  std::vector<int> entries_;     // the matmuls that could take FP8
  std::vector<Sharer> sharers_;  // for each of those
  std::vector<Factor> factors_;
  std::map<int, std::vector<int>> by_buffer_;
};

Program multiply_in_fp8(Program program, const PassOptions& options) {
  constexpr int first_capability = 89;
  const Target& target = options.target;
  if (!options.fp8 || (!target.is_cpu && target.capability < first_capability)) return program;
  const std::vector<int> candidates = candidates_in(program);
  if (candidates.empty()) return program;
  // Ranks that compute the same, as tensor parallelism's do in part, have to choose the same.
  PassOptions own = options;
  if (fusion::has_collectives(program)) own.target.time = {};
  return Narrower(std::move(program), std::move(own)).run(candidates);
}

const RegisterPass fp8_pass("fp8", multiply_in_fp8);

}  // namespace
}  // namespace stepgraph
