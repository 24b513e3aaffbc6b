#include "stepgraph/kernels/small_matmul.h"

#include <bit>

#include <fmt/format.h>

#include "stepgraph/support/numbers.h"

namespace stepgraph {
namespace {

constexpr int64_t most_loaded_bytes = int64_t{48} << 20;  // by all tiles, from the cache
constexpr int64_t enough_warps = 2048;
constexpr int most_shared_bytes = 48 << 10;
constexpr int least_block_warps = 4;
constexpr size_t most_tiles_timed = 2;

int element_bytes(const MatmulShape& shape) {
  return shape.element == Element::f32 ? 4 : 2;
}

int64_t tile_count(const MatmulShape& shape, const MatmulTile& tile) {
  return shape.batch * ceil_div(shape.rows, tile.rows) * ceil_div(shape.columns, tile.columns);
}

int tiles_each_block(const MatmulTile& tile) {
  return std::max(1, least_block_warps / tile.splits);
}

bool is_aligned(const MatmulShape& shape, const MatrixLayout& matrix) {
  const int64_t unit = 16 / element_bytes(shape);
  return matrix.alignment == 16 && matrix.leading % unit == 0 && matrix.batch_stride % unit == 0;
}

std::string side(const MatmulShape& shape, const MatrixLayout& matrix, int64_t outer,
                 bool along_depth) {
  return fmt::format("Side<{}, {}, {}, {}, {}, {}>", outer, shape.depth,
                     along_depth ? matrix.leading : 1, along_depth ? 1 : matrix.leading,
                     matrix.batch_stride, is_aligned(shape, matrix));
}

}  // namespace

std::vector<MatmulTile> small_matmul_tiles(const MatmulShape& shape) {
  if (shape.element == Element::f32 && !shape.tf32) return {};
  const auto chunks = static_cast<uint64_t>(ceil_div(shape.depth * element_bytes(shape), 64));
  std::vector<MatmulTile> tiles;
  for (MatmulTile tile : {MatmulTile{16, 16}, {16, 32}, {32, 32}, {32, 64}}) {
    const int64_t count = tile_count(shape, tile);
    const int64_t loaded = count * (tile.rows + tile.columns) * shape.depth * element_bytes(shape);
    const bool largest = tile.columns == 64;
    const bool too_wide = (tile.rows > 16 && tile.rows >= 2 * shape.rows) ||
                          (tile.columns > 16 && tile.columns >= 2 * shape.columns);
    if (loaded > most_loaded_bytes || too_wide ||
        (count > 2 * enough_warps && !largest && tile.rows == 16))
      continue;
    const auto fitting =
        static_cast<uint64_t>(most_shared_bytes / (4 * tile.rows * (tile.columns + 4)));
    const auto wanted = static_cast<uint64_t>(std::max<int64_t>(1, enough_warps / count));
    tile.splits =
        static_cast<int>(std::bit_floor(std::min({std::bit_ceil(chunks), fitting, wanted})));
    tiles.push_back(tile);
  }
  // The largest tiles that leave no multiprocessor idle move the least memory.
  constexpr int64_t enough_tiles = 100;
  while (tiles.size() > most_tiles_timed && tile_count(shape, tiles[1]) >= enough_tiles) {
    tiles.erase(tiles.begin());
  }
  tiles.resize(std::min(tiles.size(), most_tiles_timed));
  return tiles;
}

KernelSource small_matmul_kernel(const MatmulShape& shape, const MatmulTile& tile) {
  constexpr std::string_view text = R"(#include "small_matmul.cuh"
using namespace stepgraph::device;
using T = {type};
__global__ void __launch_bounds__({threads})
small_matmul_kernel(T* out, const T* left, const T* right, const T* bias) {{
  small_matmul<T, {left}, {right}, {batches}, {rows}, {columns}, {splits}, {tiles}>(
      left, right, blockIdx.x, [&](int batch, int row, int column, int count, float (&sums)[4]) {{
    for (int j = 0; j < 4; ++j) {{
      if ({biased} && j < count) sums[j] += bias[column + j];
      if ({relu}) sums[j] = larger(sums[j], 0.0F);
    }}
    T* first = out + batch * {batch_stride}LL + row * {leading}LL + column;
    if ({aligned}) return store_vector(sums, count, first);
    store_each<T>(sums, count, [&](int j) {{ return first + j; }});
  }});
}}
)";
  constexpr std::array types{"float", "double", "BFloat16", "Half"};
  using fmt::arg;
  return {
      fmt::format(text, arg("type", types.at(static_cast<size_t>(shape.element))),
                  arg("threads", 32 * tile.splits * tiles_each_block(tile)),
                  arg("left", side(shape, shape.left, shape.rows, shape.left.by_rows)),
                  arg("right", side(shape, shape.right, shape.columns, !shape.right.by_rows)),
                  arg("batches", shape.batch), arg("rows", tile.rows), arg("columns", tile.columns),
                  arg("splits", tile.splits), arg("tiles", tiles_each_block(tile)),
                  arg("biased", shape.bias_alignment > 0), arg("relu", shape.relu),
                  arg("batch_stride", shape.out.batch_stride), arg("leading", shape.out.leading),
                  arg("aligned", is_aligned(shape, shape.out))),
      "small_matmul_kernel"};
}

void launch_small_matmul(const MatmulShape& shape, const MatmulTile& tile,
                         const MatmulOperands& operands, cudaStream_t stream) {
  const int each = tiles_each_block(tile);
  const Grid grid{.blocks = static_cast<int>(ceil_div(tile_count(shape, tile), each)),
                  .threads = 32 * tile.splits * each,
                  .early = true};
  Kernel::load(small_matmul_kernel(shape, tile))
      .launch(grid, stream, operands.out, operands.left, operands.right, operands.bias);
}

}  // namespace stepgraph
