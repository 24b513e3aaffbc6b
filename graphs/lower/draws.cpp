// Dropout's masks and `bernoulli_` as loops that draw what ATen's kernels for a GPU do. A mask is a
// loop of its own, so that `recompute` draws it again in backward and never stores it.
#include <algorithm>
#include <ranges>

#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using own_calls::view_at;

constexpr int64_t offsets_in_a_block = 4;

// The first 32 bits whose uniform number, as cuRAND rounds it, is not below `chance`.
int64_t limit_for(float chance) {
  const auto all = std::views::iota(int64_t{0}, int64_t{1} << 32);
  const auto is_below = [&](int64_t bits) {
    return static_cast<float>(bits) * 0x1p-32F + 0x1p-33F < chance;
  };
  return std::ranges::partition_point(all, is_below) - all.begin();
}

bool is_dense(View view) {
  view.offset = 0;
  return view.numel() > 0 && view.numel() < (int64_t{1} << 30) &&
         is_plain(permuted(view, memory_order(view)));
}

class DrawLowering {
 public:
  DrawLowering(Program& program, int64_t threads) : program_(program), threads_(threads) {}

  void run() {
    for (Node& node : std::exchange(program_.nodes, {})) {
      if (node.draw && node.op == "aten::bernoulli_.float" && lower_bernoulli(node)) continue;
      if (node.draw && node.op == "aten::native_dropout") lower_dropout(node);
      program_.nodes.push_back(std::move(node));
    }
  }

 private:
  // Beyond one element for each thread, neighbours share no Philox block, and ATen is faster.
  bool lower_bernoulli(const Node& node) {
    const View& out = view_at(node, 0);
    const auto* chance = node.arguments[1].get<double>();
    if (chance == nullptr || node.arguments[2].get<std::monostate>() == nullptr || !is_dense(out) ||
        !loops::is_supported(out.dtype) || out.dtype == DType::f64 || out.numel() > threads_) {
      return false;
    }
    draw_into(out, static_cast<float>(*chance), 1, node);
    return true;
  }

  // Only where ATen takes 16 bytes at a time. What is left of the call is a product with the mask.
  void lower_dropout(Node& node) {
    const View input = view_at(node, 0);
    const int64_t run = 16 / size_of(input.dtype);
    const auto* dropped = node.arguments[1].get<double>();
    if (dropped == nullptr || node.fence || !is_dense(input) || input.numel() % run != 0 ||
        input.offset % run != 0 || (input.dtype != DType::f32 && !loops::is_half(input.dtype)) ||
        !node.results[0] || !node.results[1]) {
      return;
    }
    const auto kept = static_cast<float>(1 - *dropped);
    const View mask = *node.results[1];
    draw_into(mask, kept, run, node);
    node.parts = {node.op};
    node.op = "aten::native_dropout_backward";
    node.arguments = {{input}, {mask}, {1.0 / kept}};
    node.results.pop_back();
    node.draw.reset();
  }

  void draw_into(const View& out, float chance, int64_t run, const Node& origin) {
    const View row = narrowed(counters(origin), 0, origin.draw->offset / offsets_in_a_block, 1);
    lower::Builder builder(out);
    builder.store(out, builder.bernoulli(coalesced(row), limit_for(chance), threads_, run));
    program_.nodes.push_back(loops::make_call({builder.loop()}, origin));
  }

  // The offsets stay out of the kernels' source, so that equal layers share a kernel.
  const View& counters(const Node& origin) {
    if (counters_) return *counters_;
    const int generator = origin.draw->generator;
    const int64_t rows = program_.draws[generator] / offsets_in_a_block;
    counters_ = program_.add_temporary(DType::i64, {rows, 2});
    program_.nodes.insert(program_.nodes.begin(), {.op = std::string(own_calls::philox_counters_op),
                                                   .arguments = {{rows}, {StepDevice()}},
                                                   .results = {counters_},
                                                   .draw = Draw{.generator = generator}});
    return *counters_;
  }

  Program& program_;
  int64_t threads_;
  std::optional<View> counters_;
};

Program lower_draws(Program program, const PassOptions& options) {
  if (options.target.resident_threads > 0)
    DrawLowering(program, options.target.resident_threads).run();
  return program;
}

const RegisterPass draws_pass("draws", lower_draws);

}  // namespace
}  // namespace stepgraph
