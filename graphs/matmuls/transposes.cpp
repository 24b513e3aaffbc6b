// Hopper's fast TF32 matmuls want both factors along the depth, as forward has them. Backward's get
// transposed copies where that is faster:
//
//   matmul_(dw, g', x)   becomes   gt = g', xt = x', each right after the call that makes it
//                                  matmul_(dw, gt, xt')
//
// `large-products` then takes those copies into the epilogues of their makers.
#include <algorithm>

#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/graphs/matmuls/multiplication.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using own_calls::Matmul;

constexpr size_t most_transposed_tiles = 2;
constexpr double read_bytes_per_microsecond = 3e6;  // which an epilogue is spared

bool may_take_copy(const fusion::Entry& writer) {
  return writer.node.op == Matmul::op ||
         (writer.loop && !writer.loop->reduces_rows() && writer.loop->columns > 0);
}

std::optional<Choice> choice_of(Rewriter& rewriter, int entry) {
  const Node& node = rewriter[entry].node;
  std::optional<Loop> loop = rewriter[entry].loop;
  if (node.op == Matmul::op && !node.fence) loop = Multiplication::of_matmul(node).loop();
  if (!loop || !loop->has(Op::tf32_matmul) || !is_large(*loop) || loops::can_stage(*loop) ||
      loop->matmul()->arguments[0] == loop->matmul()->arguments[1])
    return std::nullopt;

  Candidate by_cublas{{entry}, node};
  for (const size_t side : {0, 1}) {
    View& factor = loop->values[loop->matmul()->arguments[side]].view;
    if (loops::suits_copies(factor) && (factor.strides.back() == 1) == (side == 0)) continue;
    const View copy = add_aligned_matrices(rewriter, factor, side == 0);
    Preparation& made = by_cublas.preparations.emplace_back(copy_call(copy, factor, node));
    if (const int writer = rewriter.last_conflict({factor}, entry);
        writer >= 0 && may_take_copy(rewriter[writer])) {
      made.after = writer;
      made.call.scope = rewriter[writer].node.scope;
      made.call.backward = rewriter[writer].node.backward;
      by_cublas.saving += static_cast<double>(factor.bytes()) / read_bytes_per_microsecond;
    }
    factor = copy;
    if (node.op == Matmul::op) by_cublas.call.arguments[Matmul::left + side] = {copy};
  }
  if (by_cublas.preparations.empty()) return std::nullopt;

  // Once it can be staged, a loop that takes its result need not read that from memory.
  if (node.op == Matmul::op) {
    const View& out = loop->effects[0].view;
    const std::vector<int> users = rewriter.conflicts({out, true}, entry, entry + window);
    if (!users.empty() && rewriter[users[0]].loop && !rewriter[users[0]].loop->reduces_rows())
      by_cublas.saving += static_cast<double>(out.bytes()) / read_bytes_per_microsecond;
  }
  Choice choice{.entries = {entry}, .allowance = 0.95};
  if (node.op == Matmul::op) choice.candidates = {by_cublas};
  for (const Tiled& tiled : staged_tilings(*loop, most_transposed_tiles)) {
    Candidate& staged = choice.candidates.emplace_back(by_cublas);
    staged.call = make_candidate(rewriter, {entry}, {tiled.loop}).call;
    staged.estimate = tiled.microseconds;
  }
  return choice.candidates.empty() ? std::nullopt : std::optional(choice);
}

Program transpose_factors(Program program, const PassOptions& options) {
  if (!can_stage_on(options.target) || !options.target.time) return program;
  Rewriter rewriter(std::move(program));
  std::vector<Choice> choices;
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    if (std::optional<Choice> choice = choice_of(rewriter, entry))
      choices.push_back(std::move(*choice));
  }
  return settle(std::move(rewriter), choices, options.target);
}

const RegisterPass transposes_pass("transposes", transpose_factors);

}  // namespace
}  // namespace stepgraph
