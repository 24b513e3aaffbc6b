#include "stepgraph/graphs/loops/kernel.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "stepgraph/graphs/loops/source.h"
#include "stepgraph/graphs/loops/staged.h"

namespace stepgraph::loops {
namespace {

// A loop in its kernel.
struct Member {
  size_t function = 0;
  Tiling tiling;
  int64_t operands = 0;
};

// Neighbours with one function and as many blocks share a test. Each function is called from one
// place.
std::string side_by_side(const std::vector<Member>& members, size_t functions) {
  std::string text = "unsigned function = 0, block = blockIdx.x, first = 0;\n";
  int64_t blocks = 0;
  int64_t operands = 0;
  for (size_t i = 0; i < members.size(); ++i) {
    const Member& member = members[i];
    const bool repeats = i > 0 && members[i - 1].function == member.function &&
                         members[i - 1].tiling.blocks() == member.tiling.blocks();
    if (members.size() > 1 && !repeats) {
      text += fmt::format(
          "if (blockIdx.x >= {0}) function = {1}, block = (blockIdx.x - {0}) % {2}, "
          "first = {3} + (blockIdx.x - {0}) / {2} * {4};\n",
          blocks, member.function, member.tiling.blocks(), operands, member.operands);
    }
    blocks += member.tiling.blocks();
    operands += member.operands;
  }
  for (size_t i = 0; i < functions; ++i) {
    text += fmt::format("if (function == {0}) loop{0}(operands.at + first, block, start);\n", i);
  }
  return text;
}

// Declares the matmul of a chain's loop, and `begin`, which loads the first of its right factor.
std::string multiplier_of(const Loop& loop, const Link& link, size_t number, int64_t operand) {
  if (loop.matmul() == nullptr)
    return fmt::format("int multiplier{0};\nconst auto begin{0} = [] {{}};\n", number);
  for (const Instruction* value = loop.values.data(); value != &loop.right(); ++value) {
    if (has_view(value->op)) ++operand;
  }
  return fmt::format(
      "{1} multiplier{0};\nconst auto begin{0} = [&] {{\nif (tile < {2}) "
      "multiplier{0}.begin(static_cast<{3}*>(operands.at[{4}]), tile * {5});\n}};\n",
      number, matmul_type(loop, link.taken), tile(loop).tiles, cuda_type(loop.right().type),
      operand, loop.tile.columns);
}

// Each loop loads the next one's weights while it works. The first meeting makes sure that no block
// writes to one that has not started.
std::string in_turn(const std::vector<Loop>& loops, const std::vector<Member>& members,
                    const Layout& layout) {
  std::string declarations = fmt::format(
      "const unsigned band = blockIdx.x / {0}, tile = blockIdx.x % {0};\n"
      "const auto begin{1} = [] {{}};\n",
      layout.cluster, loops.size());
  std::string text;
  int64_t operands = 0;
  for (size_t i = 0; i < loops.size(); ++i) {
    declarations += multiplier_of(loops[i], layout.links[i], i, operands);
    const bool is_sent = i > 0 && layout.links[i - 1].sends_to;
    if (is_sent) {
      declarations += fmt::format(
          "if (threadIdx.x == {0}) expect_rows({0}, min({1} - band * {2}, {2}U) * {3});\n", i,
          loops[i].rows(), loops[i].tile.rows,
          loops[i - 1].columns * size_of(loops[i].left().type));
    }
    text += fmt::format("meet_cluster<{}>();\n", is_sent ? 1 : layout.cluster);
    if (i == 0) text += loops[0].early ? "begin0();\nstart();\n" : "start();\nbegin0();\n";
    text += fmt::format(
        "if (tile < {0}) loop{1}(operands.at + {2}, band * {0} + tile, multiplier{3}, "
        "[&] {{ begin{4}(); {5} }}); else begin{4}();\n",
        members[i].tiling.tiles, members[i].function, operands, i, i + 1,
        is_sent ? fmt::format("link_barrier({}).await(0);", i) : "");
    operands += members[i].operands;
  }
  return declarations + text;
}

// Blocks that sum columns are few and long, and all should run at once. A matmul leaves room for
// the next kernel, and for clusters, which cannot fill every multiprocessor.
bool wants_two_blocks_each(const std::vector<Loop>& loops, int threads) {
  if (loops[0].tile.rows == 0) return loops[0].has(Op::column_sum) && threads <= 512;
  return threads == 256 &&
         std::ranges::all_of(loops, [](const Loop& loop) { return sum_registers(loop) <= 32; });
}

}  // namespace

std::string name_of_kernel(const std::vector<Loop>& loops) {
  constexpr std::array telling{
      Op::matmul,  Op::tf32_matmul, Op::windows,    Op::low_rank, Op::gather,   Op::bernoulli,
      Op::row_max, Op::row_sum,     Op::pick,       Op::exp,      Op::fast_exp, Op::log,
      Op::tanh,    Op::erf,         Op::logistic,   Op::sin,      Op::sqrt,     Op::rsqrt,
      Op::maximum, Op::column_sum,  Op::scatter_add};
  std::string name = is_chain(loops) ? "chain" : loops.size() > 1 ? "loops" : "loop";
  for (const Op op : telling) {
    if (std::ranges::any_of(loops, [op](const Loop& loop) { return loop.has(op); }))
      name += fmt::format("_{}", info(op).name);
  }
  const Loop& first = loops[0];
  return first.columns > 0 ? fmt::format("{}_{}x{}", name, first.rows(), first.columns)
                           : fmt::format("{}_{}", name, first.elements);
}

LoopKernel generate(const std::vector<Loop>& loops) {
  if (is_staged(loops[0])) return generate_staged(loops[0]);
  const Layout layout = lay_out(loops);
  int tile_threads = 0;
  for (const Loop& loop : loops) {
    if (loop.tile.rows > 0) tile_threads = 32 * loop.tile.warps();
  }
  std::vector<std::string> bodies;
  std::vector<Member> members;
  int threads = tile_threads;
  int64_t blocks = 0;
  int64_t operands = 0;
  for (size_t i = 0; i < loops.size(); ++i) {
    Member& member = members.emplace_back(Member{.tiling = tile(loops[i], tile_threads)});
    const std::string body = function_body(loops[i], member.tiling, layout.links[i]);
    member.function = std::ranges::find(bodies, body) - bodies.begin();
    if (member.function == bodies.size()) bodies.push_back(body);
    loops[i].for_each_access([&](const Instruction&) { ++member.operands; });
    threads = std::max(threads, member.tiling.threads());
    blocks += member.tiling.blocks();
    operands += member.operands;
  }
  if (is_chain(loops)) blocks = members[0].tiling.bands * layout.cluster;

  std::string text = fmt::format("#include \"{}.cuh\"\nusing namespace stepgraph::device;\n",
                                 tile_threads > 0 ? "chains" : "loops");
  if (layout.cluster > 1) text += "#include \"chain_links.cuh\"\n";
  if (std::ranges::any_of(loops, [](const Loop& loop) { return loop.has(Op::bernoulli); }))
    text += "#include \"philox.cuh\"\n";
  for (size_t i = 0; i < bodies.size(); ++i) {
    text += fmt::format(
        "__device__ __forceinline__ void loop{}(void* const* operands, unsigned block, {}) "
        "{{\n{}}}\n",
        i, is_chain(loops) ? "auto& multiplier, auto look_ahead" : "auto wait", bodies[i]);
  }
  std::string name = name_of_kernel(loops);
  text += fmt::format(
      "struct Operands {{ void* at[{}]; }};\n"
      "__global__ void __launch_bounds__({}{}) {}(const __grid_constant__ Operands operands) "
      "{{\nconst auto start = [] {{ await_earlier_kernels(); }};\n{}}}\n",
      std::max<int64_t>(operands, 1), threads, wants_two_blocks_each(loops, threads) ? ", 2" : "",
      name,
      is_chain(loops) ? in_turn(loops, members, layout) : side_by_side(members, bodies.size()));
  return {{std::move(text), std::move(name)},
          {.blocks = static_cast<int>(blocks),
           .threads = threads,
           .shared_bytes = static_cast<int>(layout.shared_bytes),
           .early = true,
           .cluster = layout.cluster}};
}

}  // namespace stepgraph::loops
