// How a staged matmul's sums reach its epilogue: through shared memory, in pieces of 64 rows of 128
// bytes. They are rounded on the way if the epilogue wants only that, and else stay float32.
#pragma once

#include "hopper.cuh"
#include "loops.cuh"
#include "staged_tiles.cuh"

namespace stepgraph::device {

/// In the loop's own rows, which go through the whole batch.
struct Piece {
  unsigned start;
  unsigned end;    ///< of its matrix or its group
  unsigned place;  ///< among the pieces side by side
  unsigned band;   ///< among those one below the other. Groups of rows have none.
};

template <typename Plan>
struct StagedResults {
  using Result = typename Plan::Result;
  static constexpr int width = 16 / sizeof(Result);
  static constexpr int pieces = Tiles<Plan>::columns / (8 * width);  ///< in each half of a tile
  /// With a gap, so that the rows that a warp writes lie in other banks.
  static constexpr int row_bytes = (Plan::tile_columns + 8) * sizeof(Result);

  char* rows;      ///< the half's first
  float* scratch;  ///< the warpgroup's own 1 KiB
  Barrier made;
  Barrier taken;
  unsigned parity = 0;
  int piece = 0;
  unsigned band = 0;

  __device__ static int thread() { return threadIdx.x % 128; }

  __device__ static Piece piece_of(const Tile& tile, int half, int piece) {
    const unsigned top = tile.row + 64 * half, place = tile.column / (8 * width) + piece;
    if constexpr (Plan::groups == Groups::rows) return {top, unsigned(tile.end), place, 0};
    const unsigned first = tile.matrix * unsigned{Plan::rows};
    return {first + top, first + Plan::rows, place, tile.matrix * bands_each + top / 64};
  }
  __device__ static bool is_inside(const Piece& piece) {
    return piece.start < piece.end && piece.place * 8 * width < Plan::columns;
  }

  /// The multiplying warpgroup's part. Thread t has the bias of columns 2t and 2t + 1.
  template <typename Shifts>
  __device__ void leave(float (&sums)[Plan::tile_columns / 2], float scale, Shifts shifts) const {
    if constexpr (sizeof(Result) == 4) {
      char* first = rows + (thread() / 32 * 16 + thread() % 32 / 4) * row_bytes + thread() % 4 * 8;
#pragma unroll
      for (int i = 0; i < Plan::tile_columns / 4; ++i) {
        *reinterpret_cast<float2*>(first + i % 2 * 8 * row_bytes + i / 2 * 32) = {sums[2 * i],
                                                                                  sums[2 * i + 1]};
      }
    } else {
      leave_rounded(sums, scale, shifts);
    }
  }

  /// Each thread takes `width` columns of four neighbouring rows.
  __device__ void take(Pack<Result, width> (&packs)[4], int twin) const {
    const char* first =
        rows + thread() / 8 * 4 * row_bytes + 128 * (twin * pieces + piece) + thread() % 8 * 16;
    if constexpr (Plan::splits > 1) {
      add_splits(packs, shared_address(first));
    } else {
      if (twin == 0) made.await(parity);
#pragma unroll
      for (int k = 0; k < 4; ++k)
        packs[k] = *reinterpret_cast<const Pack<Result, width>*>(first + k * row_bytes);
      if (twin == Plan::twins - 1 && piece == pieces - 1) taken.arrive();
    }
  }

  /// In place of `take`, past the edges.
  __device__ void skip() const {
    if (Plan::splits > 1 || piece < pieces - 1) return;
    made.await(parity);
    taken.arrive();
  }

  /// Adds up the threads' sums in a fixed order, into the first `count` columns of the band's row
  /// of partial sums. If those rows are fewer than the bands, a block keeps to its columns, and
  /// adds each later band to its first.
  template <int partial_rows, long long apart>
  __device__ void write_column_sums(float (&sums)[1][width], float* to, long long count) const {
    constexpr int columns = 8 * width;
#pragma unroll
    for (float& sum : sums[0]) {
      sum += __shfl_xor_sync(~0U, sum, 8);
      sum += __shfl_xor_sync(~0U, sum, 16);
    }
    meet_warpgroup();  // the last sums may still be read
    if (thread() % 32 < 8)
      store_vector(sums[0], width, scratch + thread() / 32 * columns + thread() % 8 * width);
    meet_warpgroup();
    if (thread() >= columns || thread() >= count) return;
    const float* all = scratch + thread();
    const float total = all[0] + all[columns] + all[2 * columns] + all[3 * columns];
    const unsigned period =
        Plan::keeps_columns ? 2 * gridDim.x / Tiles<Plan>::across : Plan::batch * bands_each;
    to += thread();
    if (band >= period) {
      atomicAdd(to + band % period * apart, total);
      return;
    }
    for (unsigned row = band; row < partial_rows; row += period)
      to[row * apart] = row == band ? total : 0;
  }

 private:
  static constexpr unsigned bands_each = (Plan::rows + 63) / 64;

  template <typename Shifts>
  __device__ void leave_rounded(float (&sums)[Plan::tile_columns / 2], float scale,
                                Shifts shifts) const {
    auto* const bias = reinterpret_cast<float2*>(scratch);
    if constexpr (Plan::has_bias) {
      bias[thread()] = {element(shifts, 0), element(shifts, 1)};
      meet_warpgroup();
    }
    const unsigned row = shared_address(rows) + (thread() / 32 * 16 + thread() % 16) * row_bytes +
                         thread() % 32 / 16 * 16;
#pragma unroll
    for (int i = 0; i < Plan::tile_columns / 16; ++i) {
      unsigned pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float2 pair{sums[8 * i + 2 * j], sums[8 * i + 2 * j + 1]};
        if constexpr (Plan::has_scale) pair = {pair.x * scale, pair.y * scale};
        if constexpr (Plan::has_bias) {
          const float2 shift = bias[8 * i + j / 2 * 4 + thread() % 4];
          pair = {pair.x + shift.x, pair.y + shift.y};
        }
        pairs[j] = pair_of(Result(), pair.x, pair.y);
      }
      store_matrices(row + 32 * i, pairs);
    }
  }

  __device__ static void add_splits(Pack<float, 4> (&packs)[4], unsigned first) {
#pragma unroll
    for (int block = 0; block < Plan::splits; ++block) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const float4 part = load_from(block, first + k * row_bytes);
        const float parts[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int j = 0; j < 4; ++j)
          packs[k].words[j] = block == 0 ? parts[j] : packs[k].words[j] + parts[j];
      }
    }
  }
};

}  // namespace stepgraph::device
