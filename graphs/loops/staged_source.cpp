// The CUDA of a staged loop: the plan and the epilogue that kernels/device/staged_matmul.cuh takes.
#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/graphs/loops/source.h"
#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph::loops {
namespace {

constexpr int staged_threads = 640;

Tiling pieces_of(const Loop& loop, const Staging& staging) {
  const Product& product = staging.product;
  return {.rows = loop.rows(),
          .columns = loop.columns,
          .width = static_cast<int>(16 / size_of(staging.handover.type)),
          .slots = 4,
          .lanes = 8,
          .groups = 16,
          .slots_go_down = true,
          .slots_touch = true,
          // A group may end at any row.
          .matrix_rows = product.groups == Groups::rows ? 1 : product.rows};
}

// The instruction names each of its registers, so it is written out for the tile's width. One
// takes at most 128 columns, since ptxas holds it to the 96 registers that a thread starts with.
std::string multiply_function(const Loop& loop, const Product& product) {
  static const std::map<DType, std::string_view> names{{DType::bf16, "bf16"},
                                                       {DType::f16, "f16"},
                                                       {DType::f32, "tf32"},
                                                       {DType::f8e4m3, "e4m3"},
                                                       {DType::f8e5m2, "e5m2"}};
  const DType type = product.left->type;
  const std::string shape = fmt::format("k{}.f32.{}.{}", 32 / size_of(type), names.at(type),
                                        names.at(product.rights[0]->type));
  const std::string transposes =
      is_half(type)
          ? fmt::format(", {:d}, {:d}", !product.left_along_depth(), !product.right_along_depth())
          : "";
  std::string text = fmt::format(
      "static __device__ void multiply(float (&d)[{}], unsigned long long left, "
      "unsigned long long right, int adds) {{\n",
      loop.tile.columns / 2);
  for (int first = 0; first < loop.tile.columns; first += 128) {
    const int count = std::min(loop.tile.columns - first, 128) / 2;
    text += fmt::format(
        "asm volatile(\"{{ .reg .pred adds; setp.ne.b32 adds, %{0}, 0; "
        "wgmma.mma_async.sync.aligned.m64n{1}{2} {{%{3}}}, %{4}, %{5}, adds, 1, 1{6}; }}\" : "
        "\"+f\"(d[{7}]) : \"l\"(left), \"l\"(right + {8}), \"r\"(adds));\n",
        count + 2, 2 * count, shape, fmt::join(index_range(0, count), ", %"), count, count + 1,
        transposes, fmt::join(index_range(first / 2, first / 2 + count), "]), \"+f\"(d["),
        first * 128 / 16);
  }
  return text + "}\n";
}

std::string plan_of(const Loop& loop, const Staging& staging) {
  const Product& product = staging.product;
  const Handover& handover = staging.handover;
  const Tile& tile = loop.tile;
  constexpr std::array groups{"none", "rows", "depth"};
  std::string text = fmt::format(
      "using Result = {};\nstatic constexpr Groups groups = Groups::{};\n"
      "static constexpr int batch = {}, rows = {}, columns = {}, depth = {}, taps = {}, "
      "term_bytes = {}, twins = {};\n",
      cuda_type(handover.type), groups.at(static_cast<size_t>(product.groups)),
      product.groups == Groups::rows ? product.offsets->view.numel() + 1 : product.batch,
      product.rows, loop.columns, product.depth, product.taps, size_of(product.left->type),
      product.twins.size());
  text += fmt::format(
      "static constexpr int tile_columns = {}, cluster = {}, splits = {}, stages = {}, "
      "scratch_at = {}, multiplying_registers = {};\n",
      tile.columns, tile.across, tile.splits, staging.stages, staging.scratch_at,
      std::max(112, tile.columns / 2 + 32));
  text += fmt::format(
      "static constexpr bool left_along_depth = {}, right_along_depth = {}, has_windows = {}, "
      "has_bias = {}, has_scale = {}, once = {}, keeps_columns = {};\n",
      product.left_along_depth(), product.right_along_depth(), product.windows.has_value(),
      !handover.biases.empty(), !handover.scales.empty(), staging.once, staging.keeps_columns);
  for (size_t side = 0; product.windows && side < 2; ++side) {
    const WindowAxis& axis = product.windows->at(side);
    text +=
        fmt::format("using {} = WindowAxis<{}, {}, {}, {}, {}>;\n", side == 0 ? "Down" : "Across",
                    axis.windows, axis.taps, axis.stride, axis.corner(0), axis.dilation);
  }
  return fmt::format("struct Plan {{\n{}{}}};\n", text, multiply_function(loop, product));
}

std::string epilogue_of(const Loop& loop, const Staging& staging,
                        const std::vector<const Instruction*>& accesses) {
  const auto address = [&](const Instruction* access) {
    return fmt::format("static_cast<{}*>(operands[{}])", cuda_type(access->type),
                       std::ranges::find(accesses, access) - accesses.begin());
  };
  const auto& [values, type, biases, scales] = staging.handover;
  const Instruction* offsets = staging.product.offsets;
  const Link link{.handed_over = values, .handed_as = type};
  const Tiling pieces = pieces_of(loop, staging);
  return fmt::format(
      "struct Epilogue {{\nvoid* const* operands;\n"
      "__device__ const int* offsets() const {{ return {}; }}\n"
      "__device__ float scale() const {{ return {}; }}\n"
      "__device__ const Plan::Result* bias(int twin) const {{ return {}; }}\n"
      "__device__ __forceinline__ void run(Piece block, const auto& results) const {{\n{}}}\n"
      "__device__ __forceinline__ void expect(Piece block) const {{\n{}}}\n}};\n",
      offsets != nullptr ? address(offsets) : "nullptr",
      scales.empty() ? "1" : fmt::format("*{}", fmt::join(mapped(scales, address), " * *")),
      biases.empty()
          ? "nullptr"
          : fmt::format("twin == 0 ? {} : {}", address(biases[0]), address(biases.back())),
      function_body(loop, pieces, link), prefetch_body(loop, pieces, link));
}

}  // namespace

LoopKernel generate_staged(const Loop& loop) {
  const Staging staging(loop);
  std::vector<const Instruction*> accesses;
  loop.for_each_access([&](const Instruction& access) { accesses.push_back(&access); });
  std::string name = "staged" + name_of_kernel({loop}).substr(std::size("loop") - 1);
  std::string text = fmt::format(
      "#include \"staged_matmul.cuh\"\n#include \"low_rank.cuh\"\n#include \"philox.cuh\"\n"
      "using namespace stepgraph::device;\n{}{}struct Operands {{ void* at[{}]; }};\n"
      "__global__ void __launch_bounds__({}, 1) {}(const __grid_constant__ Operands operands, "
      "const __grid_constant__ TensorMaps<Plan::twins> maps) {{\n"
      "StagedMatmul<Plan, Epilogue>({{operands.at}}).run(maps);\n}}\n",
      plan_of(loop, staging), epilogue_of(loop, staging, accesses), accesses.size(), staged_threads,
      name);
  return {{std::move(text), std::move(name)},
          {.blocks = staging.blocks(hopper_multiprocessors),
           .threads = staged_threads,
           .shared_bytes = static_cast<int>(staging.shared_bytes()),
           .early = true,
           .cluster = loop.tile.warps()}};
}

}  // namespace stepgraph::loops
