#include "stepgraph/graphs/loops/kernel.h"

#include <algorithm>

#include <fmt/format.h>

#include "stepgraph/graphs/loops/function.h"

namespace stepgraph::loops {
namespace {

// Loops in a run that have the same function, and differ only in their operands.
struct Run {
  size_t function = 0;
  int64_t blocks_each = 0;
  int64_t operands_each = 0;
  int64_t count = 0;
};

}  // namespace

LoopKernel generate(const std::vector<Loop>& loops) {
  std::vector<std::string> bodies;
  std::vector<Run> runs;
  int threads = 0;
  for (const Loop& loop : loops) {
    const Tiling tiling = tile(loop);
    threads = std::max(threads, tiling.threads());
    const std::string body = function_body(loop, tiling);
    const auto function = static_cast<size_t>(std::ranges::find(bodies, body) - bodies.begin());
    if (function == bodies.size()) bodies.push_back(body);
    if (runs.empty() || runs.back().function != function) {
      Run& run = runs.emplace_back(Run{function, tiling.blocks()});
      loop.for_each_access([&](const Instruction&) { ++run.operands_each; });
    }
    ++runs.back().count;
  }

  std::string text = "#include \"loops.cuh\"\nusing namespace stepgraph::device;\n";
  for (size_t i = 0; i < bodies.size(); ++i) {
    text += fmt::format(
        "__device__ __forceinline__ void loop{}(void* const* operands, unsigned block) {{\n{}}}\n",
        i, bodies[i]);
  }
  // The function is called from one place, however many runs it has.
  std::string choice;
  int64_t blocks = 0;
  int64_t operands = 0;
  for (const Run& run : runs) {
    choice += fmt::format(
        "if (blockIdx.x >= {0}) function = {1}, block = (blockIdx.x - {0}) % {2}, "
        "first = {3} + (blockIdx.x - {0}) / {2} * {4};\n",
        blocks, run.function, run.blocks_each, operands, run.operands_each);
    blocks += run.count * run.blocks_each;
    operands += run.count * run.operands_each;
  }
  std::string calls;
  for (size_t i = 0; i < bodies.size(); ++i) {
    calls += fmt::format("if (function == {0}) loop{0}(operands.at + first, block);\n", i);
  }
  // Blocks that sum columns are few and long, and all should run at once.
  const int at_once = loops[0].has(Op::column_sum) && threads <= 512 ? 2 : 1;
  text += fmt::format(
      "struct Operands {{ void* at[{}]; }};\n"
      "__global__ void __launch_bounds__({}{}) loops(const __grid_constant__ Operands operands) "
      "{{\n"
      "unsigned function = 0, block = blockIdx.x, first = 0;\n{}await_earlier_kernels();\n{}}}\n",
      std::max<int64_t>(operands, 1), threads, at_once > 1 ? ", 2" : "",
      loops.size() > 1 ? choice : "", calls);
  return {{std::move(text), "loops"},
          {.blocks = static_cast<int>(blocks), .threads = threads, .early = true}};
}

}  // namespace stepgraph::loops
