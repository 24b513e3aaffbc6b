#include "stepgraph/graphs/loops/tiling.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "stepgraph/support/numbers.h"

namespace stepgraph::loops {
namespace {

constexpr int warp = 32;
constexpr int vector_bytes = 16;
constexpr int plain_threads = 256;
constexpr int summing_threads = 512;  // blocks that sum columns are few, so they are large
constexpr int most_threads = 1024;
constexpr int64_t busy_threads = 128 * 1024;  // about what a large GPU runs at once
// A GPU starts about one block a nanosecond, which is longer than a few short rows take to load. So
// such blocks go through several bands.
constexpr int64_t most_light_blocks = 4096;

int power_of_two_over(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min<int64_t>(count, most))));
}

// The longest rows in which every view has one stride.
int64_t natural_columns(const Loop& loop) {
  int64_t columns = loop.elements;
  loop.for_each_access([&](const Instruction& access) {
    if (access.op != Op::atomic_max) columns = std::gcd(columns, access.view.sizes.back());
  });
  for (const Instruction& value : loop.values) {
    if (value.op == Op::bernoulli) columns = std::gcd(columns, value.view.sizes.back());
  }
  return columns;
}

class Tiler {
 public:
  Tiler(const Loop& loop, int threads) : loop_(loop), threads_(threads) {
    tiling_.columns = loop.columns > 0 ? loop.columns : natural_columns(loop);
    tiling_.rows = loop.elements / tiling_.columns;
    loop.for_each_access([&](const Instruction& access) {
      if (access.op == Op::atomic_max) return;
      if (access.op == Op::column_sum) {
        partial_rows_ = access.view.sizes[0];
        return;
      }
      RowsAndColumns view = *split_at(access.view, tiling_.columns);
      if (distinct_elements(view.columns) == 1) return;
      const bool by_column = tiling_.rows > 1 && distinct_elements(view.rows) == 1;
      if (!is_effect(access.op)) loaded_bytes_ += size_of(access.type);
      (by_column ? by_column_ : streamed_).push_back(std::move(view));
    });
  }

  Tiling run() && {
    tiling_.transposed = loop_.reduces_rows() && partial_rows_ == 0 && !streamed_.empty() &&
                         std::ranges::all_of(streamed_, [](const RowsAndColumns& view) {
                           return view.rows.strides.back() == 1 && view.columns.strides.back() > 1;
                         });
    if (!tiling_.transposed) tiling_.width = widest_vector();
    if (tiling_.transposed) {
      tile_transposed();
    } else if (loop_.reduces_rows()) {
      tile_rows();
    } else if (transposes()) {
      tile_to_transpose();
    } else {
      tile_freely();
    }
    tiling_.bands = partial_rows_ > 0 ? partial_rows_ : ceil_div(tiling_.rows, tiling_.band_rows());
    if (loop_.reduces_rows() && partial_rows_ == 0 && !tiling_.transposed &&
        tiling_.lanes <= warp && tiling_.slots == 1)
      tiling_.bands = ceil_div(tiling_.bands, ceil_div(tiling_.bands, most_light_blocks));
    if (loop_.reduces_rows()) tiling_.chunks = ceil_div(vectors(), tiling_.lanes * tiling_.slots);
    return tiling_;
  }

 private:
  int64_t vectors() const { return ceil_div(tiling_.columns, tiling_.width); }

  // The width that makes the most bytes vectors, with one access each.
  int widest_vector() const {
    int64_t largest = 2;
    for (const RowsAndColumns& view : streamed_)
      largest = std::max(largest, size_of(view.rows.dtype));
    int best = 1;
    int64_t most_bytes = 1;
    for (int width = 2; width * largest <= vector_bytes && width <= tiling_.columns; width *= 2) {
      int64_t bytes = 0;
      for (const RowsAndColumns& view : streamed_) {
        if (reach_of(view, width) == Reach::vector) bytes += size_of(view.rows.dtype);
      }
      if (bytes < most_bytes) continue;
      best = width;
      most_bytes = bytes;
    }
    return best;
  }

  void tile_transposed() {
    constexpr int sector = 8;  // rows, of four bytes
    constexpr int most_slots = 8;
    const bool many_rows = tiling_.rows * tiling_.columns >= most_slots * busy_threads / 4;
    tiling_.groups = tiling_.rows >= 64 * warp && many_rows ? warp : sector;
    tiling_.lanes = std::max(
        warp / tiling_.groups,
        power_of_two_over(ceil_div(tiling_.columns, most_slots), summing_threads / tiling_.groups));
    if (threads_ > 0) tiling_.lanes = threads_ / tiling_.groups;
    tiling_.slots = std::min<int64_t>(ceil_div(tiling_.columns, tiling_.lanes), most_slots);
  }

  // A group holds its row in registers if it can, with as few idle lanes as may be.
  void tile_rows() {
    const int elements_each = partial_rows_ > 0 ? 8 : 16;
    if (vectors() <= warp) {
      tiling_.lanes = power_of_two_over(vectors(), warp);
    } else if (tiling_.columns > int64_t{elements_each} * most_threads) {
      tile_long_rows();
    } else {
      const auto lanes_for = [&](int slots) { return warp * ceil_div(vectors(), warp * slots); };
      const bool small = tiling_.rows * vectors() <= 2 * busy_threads;
      const int least = static_cast<int>(ceil_div(vectors(), most_threads));
      const int most = small ? least : std::max(least, std::min(3, elements_each / tiling_.width));
      tiling_.slots = least;
      for (int slots = least + 1; slots <= most; ++slots) {
        if (slots * lanes_for(slots) <= tiling_.slots * lanes_for(tiling_.slots)) {
          tiling_.slots = slots;
        }
      }
      tiling_.lanes = static_cast<int>(lanes_for(tiling_.slots));
    }
    const int threads = partial_rows_ > 0 ? summing_threads : plain_threads / 2;
    tiling_.groups = std::max(1, threads / tiling_.lanes);
  }

  // A row of logits can stay in registers as it was loaded, since little is computed from it. Any
  // other is read again in each sweep, and large blocks keep fewer such rows in the caches.
  void tile_long_rows() {
    constexpr int64_t most_held_bytes = 112 << 10;
    constexpr int most_slots = 8;
    const bool is_light = loaded_bytes_ == 2 && tiling_.width * loaded_bytes_ == vector_bytes &&
                          loop_.has(Op::fast_exp) && !loop_.has(Op::exp) && !loop_.has(Op::tanh);
    const int64_t bytes = tiling_.columns * loaded_bytes_;
    const bool is_held = is_light && bytes <= most_held_bytes;
    const bool is_large = is_light && vectors() > most_slots * summing_threads;
    tiling_.lanes = is_large ? most_threads : summing_threads;
    tiling_.slots = is_held ? static_cast<int>(ceil_div(vectors(), tiling_.lanes)) : 4;
  }

  bool transposes() const {
    return partial_rows_ == 0 && tiling_.rows >= warp && vectors() >= warp / 4 &&
           std::ranges::any_of(loop_.effects, [&](const Instruction& effect) {
             return is_transposed(effect, tiling_.columns);
           });
  }

  void tile_to_transpose() {
    tiling_.slots_go_down = tiling_.slots_touch = true;
    tiling_.slots = 4;
    tiling_.lanes = warp / 4;
    tiling_.groups = plain_threads / tiling_.lanes;
    tiling_.tiles = ceil_div(vectors(), tiling_.lanes);
  }

  void tile_freely() {
    const int threads = partial_rows_ > 0 ? summing_threads : plain_threads;
    const int64_t work = tiling_.rows * vectors();
    if (partial_rows_ > 0 || !by_column_.empty()) {
      tiling_.slots_go_down = true;
      if (partial_rows_ == 0 && work >= busy_threads)
        tiling_.slots = work >= 4 * busy_threads ? 4 : 2;
    } else if (work >= 2 * busy_threads) {
      tiling_.slots = 2;
      tiling_.slots_go_down = vectors() < 16 * plain_threads;
    }
    const int64_t places = ceil_div(vectors(), tiling_.slots_go_down ? 1 : tiling_.slots);
    tiling_.lanes = static_cast<int>(std::min<int64_t>(places, plain_threads));
    // Narrower tiles, where they leave fewer threads idle.
    const auto busy_share = [&](int lanes) {
      const int64_t blocks = ceil_div(places, lanes) * ceil_div(tiling_.rows, threads / lanes);
      return static_cast<double>(places * tiling_.rows) / static_cast<double>(blocks * threads);
    };
    for (int lanes = plain_threads / 2; lanes >= warp; lanes /= 2) {
      if (busy_share(lanes) > 1.05 * busy_share(tiling_.lanes)) tiling_.lanes = lanes;
    }
    tiling_.shares_draws = tiling_.width >= 4 && vectors() >= 4 &&
                           std::ranges::any_of(loop_.values, [&](const Instruction& value) {
                             return runs_down(loop_, value, tiling_.columns);
                           });
    if (tiling_.shares_draws) tiling_.lanes = warp / 4;
    tiling_.tiles = ceil_div(places, tiling_.lanes);
    tiling_.groups = threads / tiling_.lanes;
    if (partial_rows_ > 0 && tiling_.rows >= 2 * partial_rows_ * tiling_.groups) tiling_.slots = 2;
  }

  const Loop& loop_;
  int threads_;
  Tiling tiling_;
  int64_t partial_rows_ = 0;
  int64_t loaded_bytes_ = 0;               // for each element
  std::vector<RowsAndColumns> streamed_;   // views that differ in each element
  std::vector<RowsAndColumns> by_column_;  // and those that are the same in each row
};

// Each row of the tile has a group, and as many threads as may be have work.
Tiling within_tile(const Loop& loop) {
  const Tile& tile = loop.tile;
  const int most_lanes = warp * tile.warps() / tile.rows;
  Tiling tiling{.rows = loop.rows(),
                .columns = loop.columns,
                .width = std::clamp(tile.columns / most_lanes, 1, 4),
                .groups = tile.rows,
                .tiles = ceil_div(loop.columns, tile.columns),
                .matrix_rows = loop.rows()};
  tiling.lanes = std::min(most_lanes, tile.columns / tiling.width);
  tiling.slots = tile.columns / (tiling.lanes * tiling.width);
  if (loop.matmul() != nullptr) tiling.matrix_rows = loop.left().view.sizes.rbegin()[1];
  tiling.bands = tiling.rows / tiling.matrix_rows * ceil_div(tiling.matrix_rows, tile.rows);
  return tiling;
}

}  // namespace

Tiling tile(const Loop& loop, int threads) {
  return loop.tile.rows > 0 ? within_tile(loop) : Tiler(loop, threads).run();
}

bool runs_down(const Loop& loop, const Instruction& value, int64_t columns) {
  if (value.op != Op::bernoulli || loop.values[value.arguments[4]].number < 4) return false;
  const RowsAndColumns places = *split_at(value.view, columns);
  const auto in_fours = [](int64_t count) { return count % 4 == 0; };
  const std::vector<int64_t>& down = places.rows.strides;
  return down.back() == 1 && in_fours(places.rows.sizes.back()) && in_fours(value.view.offset) &&
         std::all_of(down.begin(), down.end() - 1, in_fours) &&
         std::ranges::all_of(places.columns.strides, in_fours);
}

Reach reach_of(const RowsAndColumns& view, int width) {
  const View& columns = view.columns;
  if (columns.sizes.size() > 1 && columns.sizes.back() % width != 0) return Reach::scattered;
  if (columns.strides.back() == 0) return Reach::repeated;
  if (width == 1) return Reach::vector;
  const int64_t unit = std::min<int64_t>(width, vector_bytes / size_of(columns.dtype));
  const auto aligned = [&](int64_t elements) { return elements % unit == 0; };
  const bool whole = columns.strides.back() == 1 && aligned(view.rows.offset) &&
                     std::ranges::all_of(view.rows.strides, aligned) &&
                     std::all_of(columns.strides.begin(), columns.strides.end() - 1, aligned);
  return whole ? Reach::vector : Reach::scattered;
}

bool is_transposed(const Instruction& access, int64_t columns) {
  if (access.op != Op::store || !is_floating(access.type)) return false;
  RowsAndColumns view = *split_at(access.view, columns);
  std::swap(view.rows, view.columns);
  std::swap(view.rows.offset, view.columns.offset);
  return view.rows.strides.back() > 1 && reach_of(view, 4) == Reach::vector;
}

}  // namespace stepgraph::loops
