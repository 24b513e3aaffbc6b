// A large matmul on Hopper, with a loop as its epilogue. A block stays for many tiles of 128 rows,
// and its five warpgroups work side by side:
//
//   one copies the factors to shared memory, some stages ahead
//   two multiply 64 rows each, and leave the result in shared memory
//   two run the loop on those results, while the next tile is multiplied
//
// The blocks of a cluster take tiles one below the other, and each copies a share of the right
// factor to all. Or else they split the depth of one tile, and each adds up some of its pieces.
#pragma once

#include "staged_copies.cuh"
#include "staged_results.cuh"

namespace stepgraph::device {

alignas(16) extern __shared__ char staged_shared[];

/// `Plan` has the sizes and the layouts, and `multiply`: one wgmma over the tile's columns. `Loop`
/// has the operands, and runs on a Piece.
template <typename Plan, typename Loop>
class StagedMatmul {
  using Own = Tiles<Plan>;
  using Results = StagedResults<Plan>;
  using Maps = TensorMaps<Plan::twins>;
  static constexpr int stage_bytes = 128 * (128 + Plan::tile_columns);
  static constexpr int scratch_at = Plan::scratch_at;  // 1 KiB for each of four groups
  static constexpr int barriers_at = scratch_at + 4096;

 public:
  __device__ explicit StagedMatmul(Loop loop)
      : shared_(staged_shared + (0U - shared_address(staged_shared)) % 1024),
        address_(shared_address(shared_)),
        tiles_{loop.offsets()},
        loop_(loop) {}

  __device__ void run(const Maps& maps) const {
    if (threadIdx.x == 0) start_barriers();
    if (threadIdx.x / 32 == 1 && threadIdx.x % 32 <= Plan::twins)
      prefetch_map(maps.at[threadIdx.x % 32]);
    meet_blocks<Plan::cluster>();
    await_earlier_kernels();
    const int group = __shfl_sync(~0U, threadIdx.x / 128, 0);
    if (group < 2) {
      set_registers<96, Plan::multiplying_registers>();
      multiply(group);
    } else if (group < 4) {
      set_registers<96, 224 - Plan::multiplying_registers>();
      if constexpr (Plan::splits > 1) {
        finish_split(group);
      } else {
        finish(group);
      }
    } else {
      set_registers<96, 32>();
      if (thread() == 0) copy(maps);
    }
  }

 private:
  static constexpr int pieces = Results::pieces;
  // Nothing hides the loop on a block's last tile, so the multiplying warpgroups take a share.
  static constexpr bool helps = pieces > Plan::splits && !Plan::keeps_columns;
  static constexpr int unhelped = helps ? (pieces + 1) / 2 : pieces;
  // A wgmma takes 32 bytes of each row.
  static constexpr int parts = Plan::depth < Own::terms && Plan::groups != Groups::depth
                                   ? (Plan::depth * Plan::term_bytes + 31) / 32
                                   : 4;

  struct Turn {
    unsigned stage = 0, parity = 0;

    __device__ void next() {
      if (++stage == Plan::stages) stage = 0, parity ^= 1;
    }
  };

  __device__ static int thread() { return threadIdx.x % 128; }

  __device__ Barrier barrier(unsigned number) const {
    return {address_ + barriers_at + 8 * number};
  }
  __device__ Barrier filled(unsigned stage) const { return barrier(4 + stage); }
  __device__ Barrier used(unsigned stage) const { return barrier(4 + Plan::stages + stage); }

  // The results of a block with one tile take the place of its stages.
  __device__ Results results_of(int half, int group) const {
    constexpr int results_at = Plan::once ? 0 : Plan::stages * stage_bytes;
    return {shared_ + results_at + 64 * half * Results::row_bytes,
            reinterpret_cast<float*>(shared_ + scratch_at + 1024 * group), barrier(half),
            barrier(2 + half)};
  }

  __device__ void start_barriers() const {
    for (int number = 0; number < 4; ++number) barrier(number).start(128);
    for (int stage = 0; stage < Plan::stages; ++stage)
      filled(stage).start(1), used(stage).start(8 * Plan::cluster);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void copy(const Maps& maps) const {
    Turn turn;
#pragma unroll 1
    for (Tile tile = tiles_.first(); Own::exists(tile); tile = tiles_.after(tile)) {
      const StagedCopies<Plan> copies(maps, tile);
#pragma unroll 1
      for (int step = Own::first_step(); step < Own::end_step(tile); ++step, turn.next()) {
        used(turn.stage).await(turn.parity ^ 1);
        filled(turn.stage).arrive_before(stage_bytes);
        copies.start(address_ + turn.stage * stage_bytes, step, filled(turn.stage));
      }
    }
    // The block has to stay until the others have arrived here for the last time.
    for (int i = 0; Plan::cluster > 1 && i < Plan::stages; ++i, turn.next())
      used(turn.stage).await(turn.parity ^ 1);
  }

  __device__ void add_steps(float (&sums)[Plan::tile_columns / 2], const Tile& tile, int half,
                            Turn& turn) const {
    const int first = Own::first_step(), end = Own::end_step(tile);
#pragma unroll 1
    for (int step = first; step < end; ++step, turn.next()) {
      const unsigned from = address_ + turn.stage * stage_bytes;
      filled(turn.stage).await(turn.parity);
      begin_products();
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        Plan::multiply(sums, describe_factor<Plan::left_along_depth>(from + half * box_bytes, part),
                       describe_factor<Plan::right_along_depth>(from + 2 * box_bytes, part),
                       part > 0 || step > first);
      }
      await_products();
      pin(sums);
      if (Plan::cluster == 1 && thread() % 32 == 0) used(turn.stage).arrive();
      if (Plan::cluster > 1 && thread() % 32 < Plan::cluster)
        used(turn.stage).arrive_in(thread() % 32);
    }
    if (Plan::groups == Groups::none || end > 0) return;
#pragma unroll
    for (float& sum : sums) sum = 0;
  }

  __device__ auto bias_of(const Tile& tile) const {
    using Result = typename Plan::Result;
    const int twin = 2 * thread() / Own::columns;
    const int column = tile.column + 2 * thread() % Own::columns;
    return load_each<Result, 2>(Plan::has_bias && twin < Plan::twins ? Plan::columns - column : 0,
                                [&](int j) { return loop_.bias(twin) + column + j; });
  }

  __device__ void multiply(int half) const {
    Tile tile = tiles_.first();
    if (!Plan::once && !Own::exists(tile)) return;
    Results results = results_of(half, half);
    const float scale = loop_.scale();
    Turn turn;
    float sums[Plan::tile_columns / 2];
#pragma unroll 1
    for (;; results.parity ^= 1) {
      const auto shifts = bias_of(tile);
      add_steps(sums, tile, half, turn);
      if constexpr (Plan::once) {
        asm volatile("bar.sync 6, 256;" ::: "memory");  // the other half has read its factors
      } else {
        results.taken.await(results.parity ^ 1);
      }
      results.leave(sums, scale, shifts);
      if constexpr (Plan::splits == 1) results.made.arrive();
      const Tile next = tiles_.after(tile);
      if (!Own::exists(next)) break;
      tile = next;
    }
    if constexpr (Plan::splits > 1 && helps) {
      finish_split(half);
    } else if constexpr (Plan::splits > 1) {
      meet_blocks<Plan::splits>();
    } else if constexpr (helps) {
#pragma unroll 1
      for (int piece = unhelped; piece < pieces; ++piece) run_loop(results, tile, half, piece);
    }
  }

  __device__ void run_loop(Results results, const Tile& tile, int half, int number) const {
    const Piece piece = Results::piece_of(tile, half, number);
    results.piece = number;
    results.band = piece.band;
    if (Results::is_inside(piece)) {
      loop_.run(piece, results);
    } else {
      results.skip();
    }
  }

  __device__ void expect(const Tile& tile, int half, int number) const {
    const Piece piece = Results::piece_of(tile, half, number);
    if (Own::exists(tile) && Results::is_inside(piece)) loop_.expect(piece);
  }

  // Two warps to a scheduler cannot hide a load from memory, so it is asked for a tile ahead.
  __device__ void finish(int group) const {
    const int half = group % 2;
    Results results = results_of(half, group);
    Tile tile = tiles_.first();
#pragma unroll 1
    for (int piece = 1; piece < pieces; ++piece) expect(tile, half, piece);
#pragma unroll 1
    for (; Own::exists(tile); results.parity ^= 1) {
      const Tile next = tiles_.after(tile);
#pragma unroll 1
      for (int piece = 0; piece < (Own::exists(next) ? pieces : unhelped); ++piece) {
        expect(next, half, piece);
        run_loop(results, tile, half, piece);
      }
      tile = next;
    }
  }

  // The second meeting keeps each block's sums there until the others have read them.
  __device__ void finish_split(int group) const {
    constexpr int apart = (helps ? 4 : 2) * Plan::splits;
    const Tile tile = tiles_.first();
    const int first = (group ^ 2) * Plan::splits + Own::own_block();
#pragma unroll 1
    for (int i = first; group >= 2 && i < 2 * pieces; i += 2 * Plan::splits)
      expect(tile, i % 2, i / 2);
    meet_blocks<Plan::splits>();
#pragma unroll 1
    for (int i = first; i < 2 * pieces; i += apart)
      run_loop(results_of(i % 2, group), tile, i % 2, i / 2);
    meet_blocks<Plan::splits>();
  }

  char* shared_;
  unsigned address_;
  Own tiles_;
  Loop loop_;
};

}  // namespace stepgraph::device
