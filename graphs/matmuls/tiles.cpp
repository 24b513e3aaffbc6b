#include <algorithm>
#include <cmath>
#include <map>

#include "stepgraph/graphs/loops/chain.h"
#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/graphs/loops/tiling.h"
#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::matmuls {
namespace {

using loops::Tile;

// An H100, roughly. Rates are for one multiprocessor and one cycle.
constexpr double multiprocessors = loops::hopper_multiprocessors;
constexpr double cycles_per_microsecond = 1750;
constexpr double far_bytes = 26;    // from the L2 cache
constexpr double near_bytes = 100;  // from L1 or shared memory
constexpr double tensor_rate = 600;
constexpr double exact_rate = 120;
constexpr double load_cycles = 400;
constexpr int resident_warps = 16;

constexpr double most_microseconds = 16;  // from here on cuBLASLt's staged kernels win

bool suits(const Loop& loop, bool warps_are_given) {
  const Tile& tile = loop.tile;
  const loops::Tiling tiling = loops::tile(loop);
  const bool has_room = std::ranges::all_of(loop.effects, [&](const Instruction& effect) {
    return effect.op != Op::column_sum || effect.view.sizes[0] >= tiling.bands;
  });
  const int most_sums = tile.warps() > 8 ? 32 : 64;
  const bool has_idle_warps =
      loop.left().view.sizes.back() * size_of(loop.left().type) <= 32 * tile.splits;
  return has_room && sum_registers(loop) <= most_sums && loops::lay_out({loop}).fits() &&
         (tiling.tiles == 1 || !loop.reduces_rows()) && tiling.slots <= 8 &&
         (warps_are_given || tile.splits == 1 || !has_idle_warps);
}

double streamed_bytes(const Loop& loop) {
  double bytes = 0;
  loop.for_each_access([&](const Instruction& access) {
    if (is_factor(access.op)) return;
    bytes += static_cast<double>(std::min(loop.elements, distinct_elements(access.view)) *
                                 size_of(access.type));
  });
  return bytes;
}

// Infinite for a tile that does not suit.
double estimate_staged(const Loop& loop) {
  constexpr double boxed_bytes = 44;  // while all multiprocessors copy
  constexpr double most_boxed_bytes = 64;
  constexpr double remote_bytes = 16;  // from another block's shared memory
  // The multiprocessors that clusters of each size can fill.
  constexpr std::array in_clusters{0.0, 132.0, 132.0, 114.0, 120.0, 105.0, 102.0, 105.0, 112.0};
  constexpr double start_cycles = 3500;
  constexpr double split_cycles = 1200;
  const Tile& tile = loop.tile;
  const loops::Staging staging(loop);
  const loops::Product& product = staging.product;
  if (!staging.is_possible || staging.columns >= loop.columns + 64) return HUGE_VAL;
  const auto tiles = static_cast<double>(staging.tiles);
  const double at_once =
      std::min<double>(staging.blocks(loops::hopper_multiprocessors), in_clusters.at(tile.splits));
  const double rate = std::min(boxed_bytes * multiprocessors / at_once, most_boxed_bytes);
  const double rows = std::min<double>(tile.rows, static_cast<double>(product.rows));
  const double steps =
      static_cast<double>(ceil_div(staging.steps, tile.splits)) /
      static_cast<double>(product.groups == loops::Groups::depth ? product.batch : 1);
  const double multiplying =
      steps * std::max(4.0 * tile.columns, 128 * (rows + 1.0 * tile.columns / tile.across) / rate);
  const double area = tile.rows * staging.columns;
  const double finishing =
      std::max(streamed_bytes(loop) / tiles / far_bytes,
               area * static_cast<double>(loop.values.size()) / 96 / tile.splits);
  const double waves = std::ceil(tiles / at_once);
  const double adding = split_cycles + 4 * area * (tile.splits - 1) / tile.splits / remote_bytes;
  const double cycles =
      tile.splits > 1 ? waves * (multiplying + adding + finishing)
                      : waves * std::max(multiplying, finishing) + std::min(multiplying, finishing);
  return (start_cycles + cycles) / cycles_per_microsecond;
}

}  // namespace

double estimate(const Loop& loop, double crowd) {
  const Tile& tile = loop.tile;
  const auto blocks = static_cast<double>(loops::tile(loop).blocks());
  double busy = streamed_bytes(loop) / blocks / far_bytes;
  double waiting = load_cycles;
  if (loop.matmul() != nullptr) {
    const auto depth = static_cast<double>(loop.left().view.sizes.back());
    const double bytes = depth * static_cast<double>(size_of(loop.left().type));
    const bool exact = loop.matmul()->op == Op::matmul && loop.left().type == DType::f32;
    const double area = tile.rows * tile.columns;
    busy += std::max({bytes * (tile.rows + tile.columns) / far_bytes,
                      bytes * (tile.across * tile.rows + tile.columns) / near_bytes,
                      area * depth / (exact ? exact_rate : tensor_rate) *
                          std::max(1.0, 4.0 / tile.warps())}) +
            8 * area * tile.splits / near_bytes;
    const int fragment = tile.rows + tile.columns / tile.across;
    waiting += static_cast<double>(4 * fragment * rounds_of(loop));
    waiting += load_cycles * static_cast<double>(ceil_div(rounds_of(loop), rounds_at_once(loop))) +
               area * static_cast<double>(loop.values.size()) / (8 * tile.warps());
  }
  const double each = std::ceil(blocks * crowd / multiprocessors);
  const int at_once = std::max(1, resident_warps / tile.warps());
  return (each * busy + std::ceil(each / at_once) * waiting) / cycles_per_microsecond;
}

std::vector<Tiled> tilings(const Loop& loop, const Wanted& wanted) {
  if (!has_plain_product(loop)) return {};
  const auto allows = [](int given, int size) { return given == 0 || given == size; };
  std::map<std::pair<int, int>, std::pair<double, Tile>> best;  // for each shape
  Loop tried = loop;
  const auto consider = [&](const Tile& tile) {
    tried.tile = tile;
    const bool too_wide = tile.columns > 16 && tile.columns >= 2 * loop.columns;
    const bool too_high = tile.rows > 16 && loop.left().view.sizes.rbegin()[1] <= 16;
    if (!allows(wanted.rows, tile.rows) || !allows(wanted.columns, tile.columns) ||
        !allows(wanted.warps, tile.warps()) || tile.warps() > 16 || too_wide || too_high ||
        !suits(tried, wanted.warps > 0)) {
      return;
    }
    const std::pair found(estimate(tried, wanted.crowd), tile);
    auto& known = best.try_emplace({tile.rows, tile.columns}, found).first->second;
    if (found.first < known.first) known = found;
  };
  for (const int rows : {16, 32}) {
    for (const int each : {16, 32, 64}) {
      for (const int across : {1, 2, 4, 8}) {
        for (const int splits : {1, 2, 4, 8, 16}) consider({rows, each * across, across, splits});
      }
    }
  }
  std::vector<Tiled> all;
  for (const auto& [shape, found] : best) {
    tried.tile = found.second;
    if (found.first <= most_microseconds * wanted.crowd) all.push_back({tried, found.first});
  }
  std::ranges::stable_sort(all, {}, &Tiled::microseconds);
  return all;
}

bool is_large(const Loop& loop) {
  constexpr double fewest_operations = 1 << 26;
  return loop.matmul() != nullptr && loops::Product(loop).operations() >= fewest_operations;
}

bool fills_gpu(const Loop& loop) {
  constexpr int64_t fewest_tiles = 96;
  return loop.tile.splits == 1 && loops::Staging(loop).tiles >= fewest_tiles;
}

std::vector<Tiled> staged_tilings(const Loop& loop, size_t most) {
  constexpr double hopeless = 1.25;
  if (!is_large(loop) || !loops::can_stage(loop)) return {};
  std::vector<Tiled> all;
  Loop tried = loop;
  const auto add_best = [&](int columns, const std::vector<std::pair<int, int>>& clusters) {
    std::pair best(HUGE_VAL, Tile());
    for (const auto& [across, splits] : clusters) {
      tried.tile = {loops::staged_rows, columns, across, splits};
      if (const double time = estimate_staged(tried); time < best.first) best = {time, tried.tile};
    }
    tried.tile = best.second;
    if (best.first < HUGE_VAL) all.push_back({tried, best.first});
  };
  for (const int columns : {256, 192, 128, 64}) {
    add_best(columns, {{1, 1}, {2, 1}});
    add_best(columns, {{1, 2}, {1, 3}, {1, 4}, {1, 5}, {1, 6}, {1, 8}});
  }
  std::ranges::stable_sort(all, {}, &Tiled::microseconds);
  all.resize(std::min(all.size(), most));
  while (all.size() > 1 && all.back().microseconds > hopeless * all[0].microseconds) all.pop_back();
  return all;
}

}  // namespace stepgraph::matmuls
