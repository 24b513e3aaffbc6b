// Which tiles of a staged matmul a block takes, and which terms of each.
#pragma once

namespace stepgraph::device {

/// What the offsets of a grouped matmul divide.
enum class Groups { none, rows, depth };

/// 128 rows of the result.
struct Tile {
  unsigned number = 0;
  int matrix = -1;  ///< of the batch, or the group. Rows after the last group are one more.
  int row = 0;
  int column = 0;
  int begin = 0;  ///< the group's first row or term
  int end = 0;
  int first_band = 0;  ///< of the group's rows
};

template <typename Plan>
struct Tiles {
  static constexpr int columns = Plan::tile_columns / Plan::twins;
  static constexpr int across = (Plan::columns + columns - 1) / columns;
  static constexpr int blocks = Plan::cluster * Plan::splits;
  /// A step takes 128 bytes of each row.
  static constexpr int terms = 128 / Plan::term_bytes;
  static constexpr int steps_each_tap = (Plan::depth + terms - 1) / terms;

  const int* offsets;

  __device__ static int own_block() { return blockIdx.x % blocks; }
  __device__ static bool exists(const Tile& tile) { return tile.matrix < Plan::batch; }

  __device__ Tile first() const { return at({}, blockIdx.x / blocks); }
  __device__ Tile after(const Tile& tile) const {
    return Plan::once ? Tile{0, Plan::batch} : at(tile, tile.number + gridDim.x / blocks);
  }

  __device__ static int first_step() { return Plan::splits > 1 ? split_at(own_block()) : 0; }
  __device__ static int end_step(const Tile& tile) {
    if (Plan::groups == Groups::depth) return (tile.end - tile.begin + terms - 1) / terms;
    if (Plan::groups == Groups::rows && tile.matrix == Plan::batch - 1) return 0;
    return split_at(Plan::splits > 1 ? own_block() + 1 : 1);
  }

 private:
  __device__ static int split_at(int split) {
    return Plan::taps * steps_each_tap * split / Plan::splits;
  }

  // Fails the step, as ATen does. An assertion is a call, with which ptxas would not overlap wgmma.
  __device__ static void check(const Tile& tile, int most) {
    if (tile.begin < 0 || tile.end < tile.begin || tile.end > most) asm volatile("trap;");
  }

  __device__ Tile at(Tile tile, unsigned number) const {
    tile.number = number;
    if constexpr (Plan::groups == Groups::rows) {
      const int band = number / across;
      const auto end_band = [&] { return tile.first_band + (tile.end - tile.begin + 127) / 128; };
      while (band >= end_band() && ++tile.matrix < Plan::batch) {
        tile.first_band = end_band();
        tile.begin = tile.end;
        tile.end = tile.matrix < Plan::batch - 1 ? offsets[tile.matrix] : Plan::rows;
        check(tile, Plan::rows);
      }
      tile.row = tile.begin + (band - tile.first_band) * 128;
      tile.column = number % across * columns;
    } else {
      // Neighbours go along the shorter side, so that the smaller factor is the one read again.
      constexpr bool by_rows = Plan::columns <= Plan::rows || Plan::keeps_columns;
      constexpr int bands = (Plan::rows + 128 * Plan::cluster - 1) / (128 * Plan::cluster);
      const int band = by_rows ? number / across % bands : number % bands;
      tile.matrix = number / (bands * across);
      tile.row = (band * Plan::cluster + own_block() % Plan::cluster) * 128;
      tile.column = (by_rows ? number % across : number / bands % across) * columns;
      if (Plan::groups == Groups::depth && exists(tile)) {
        tile.begin = tile.matrix > 0 ? offsets[tile.matrix - 1] : 0;
        tile.end = offsets[tile.matrix];
        check(tile, Plan::depth);
      }
    }
    return tile;
  }
};

}  // namespace stepgraph::device
