#include "stepgraph/graphs/loops/staged.h"

#include <algorithm>

#include "stepgraph/graphs/loops/matmul.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::loops {
namespace {

constexpr int row_bytes = 128;  // that a step takes of each row
constexpr int band_rows = 64;   // that the epilogue takes at a time
constexpr int64_t most_stages = 8;
// As kernels/device/staged_matmul.cuh lays it out: scratch, barriers, and room to align it.
constexpr int64_t other_shared_bytes = 4096 + 256 + 1024;
constexpr int64_t room_for_tiles = hopper_shared_bytes - other_shared_bytes;

std::vector<const Instruction*> users_of(const Loop& loop, int value) {
  std::vector<const Instruction*> users;
  for (const auto* list : {&loop.values, &loop.effects}) {
    for (const Instruction& user : *list) {
      if (std::ranges::count(user.arguments, value) > 0) users.push_back(&user);
    }
  }
  return users;
}

// If `value` is only the first operand of an `op`, moves on to that, and gives its second.
const Instruction* pass_through(const Loop& loop, int& value, Op op) {
  const std::vector<const Instruction*> users = users_of(loop, value);
  if (users.size() != 1 || users[0]->op != op || users[0]->arguments[0] != value) return nullptr;
  value = static_cast<int>(users[0] - loop.values.data());
  return &loop.values[users[0]->arguments[1]];
}

bool is_bias(const Loop& loop, const Instruction& value, DType type) {
  if (value.op != Op::load || value.type != type) return false;
  const auto [rows, columns] = *split_at(value.view, loop.columns);
  return distinct_elements(rows) == 1 && columns.strides == std::vector<int64_t>{1};
}

bool is_scale(const Instruction* value) {
  return value->op == Op::load && value->type == DType::f32 && distinct_elements(value->view) == 1;
}

std::optional<Handover> rounded_handover(const Loop& loop, int value) {
  Handover found;
  if (const Instruction* scale = pass_through(loop, value, Op::mul)) {
    for (const int factor : scale->arguments) found.scales.push_back(&loop.values[factor]);
    if (scale->op != Op::mul || !std::ranges::all_of(found.scales, is_scale)) return std::nullopt;
  }
  const Instruction* bias = pass_through(loop, value, Op::add);
  const std::vector<const Instruction*> users = users_of(loop, value);
  found.values = {value};
  found.type = users.at(0)->type;
  const auto rounds = [&](const Instruction* user) {
    return (user->op == Op::cast || user->op == Op::store) && user->type == found.type;
  };
  if (!is_half(found.type) || !std::ranges::all_of(users, rounds) ||
      (bias != nullptr && !is_bias(loop, *bias, found.type)))
    return std::nullopt;
  if (bias != nullptr) found.biases = {bias};
  return found;
}

Handover handover_of(const Loop& loop, const Product& product) {
  std::optional<Handover> all = rounded_handover(loop, product.twins[0]);
  if (!all || loop.tile.splits > 1) return {product.twins};
  if (product.twins.size() == 1) return *all;
  const std::optional<Handover> twin = rounded_handover(loop, product.twins[1]);
  if (!twin || twin->type != all->type || twin->scales != all->scales ||
      twin->biases.size() != all->biases.size())
    return {product.twins};
  all->values.push_back(twin->values[0]);
  all->biases.insert(all->biases.end(), twin->biases.begin(), twin->biases.end());
  return *all;
}

// From the images' last pixel to the last window's corner.
int64_t last_corner(const WindowAxis& axis, int64_t pixels) {
  return axis.corner(axis.windows - 1) - (pixels - 1);
}

// The ranges are those of the copy engine's fields.
bool suits_window_copies(const View& images, const Windows& windows) {
  const auto suits = [&](size_t side) {
    const WindowAxis& axis = windows.at(side);
    const int64_t corners =
        std::max(std::abs(axis.corner(0)), std::abs(last_corner(axis, images.sizes[1 + side])));
    return corners < 128 && std::abs((axis.taps - 1) * axis.dilation) < 256 && axis.stride <= 8;
  };
  return suits(0) && suits(1) && is_aligned_matrix(images) && images.sizes.back() > 1 &&
         images.numel() < (int64_t{1} << 31);
}

}  // namespace

bool suits_copies(const View& factor) {
  return is_aligned_matrix(factor) && factor.numel() < (int64_t{1} << 31) &&
         std::ranges::count(factor.strides, 1) == 1 && std::ranges::count(factor.strides, 0) == 0;
}

bool can_stage(const Loop& loop) {
  if (loop.matmul() == nullptr || loop.reduces_rows() || loop.elements >= (int64_t{1} << 31))
    return false;
  const Product product(loop);
  const View& left = product.left->view;
  const bool along_depth = product.left_along_depth() && product.right_along_depth();
  const bool suits_tensor_cores =
      is_half(left.dtype) ||
      (along_depth && (is_fp8(left.dtype) || loop.matmul()->op == Op::tf32_matmul));
  const auto has_room = [&](const Instruction& effect) {
    return effect.op != Op::column_sum ||
           (effect.type == DType::f32 && product.groups != Groups::rows);
  };
  const auto is_copied = [](const Instruction* right) { return suits_copies(right->view); };
  return suits_tensor_cores && std::ranges::all_of(product.rights, is_copied) &&
         (product.windows ? suits_window_copies(left, *product.windows) : suits_copies(left)) &&
         (product.groups != Groups::depth ||
          (!product.left_along_depth() && !product.right_along_depth())) &&
         std::ranges::all_of(loop.effects, has_room);
}

Staging::Staging(const Loop& loop)
    : product(loop),
      handover(handover_of(loop, product)),
      columns(loop.tile.columns / static_cast<int>(product.twins.size())),
      steps(product.taps * ceil_div(product.depth * size_of(product.left->type), row_bytes)),
      unit_(loop.tile.warps()) {
  const Tile& tile = loop.tile;
  const bool by_groups = product.groups == Groups::rows;
  const int64_t across = ceil_div(loop.columns, columns);
  const int64_t down = ceil_div(product.rows, int64_t{tile.rows} * tile.across) +
                       (by_groups ? product.offsets->view.numel() : 0);
  most_blocks_ = tiles = product.batch * down * across * unit_;
  for (const Instruction& effect : loop.effects) {
    if (effect.op != Op::column_sum ||
        effect.view.sizes[0] >= product.batch * ceil_div(product.rows, band_rows))
      continue;
    keeps_columns = true;
    unit_ = across * tile.across;
    most_blocks_ = std::min(most_blocks_, effect.view.sizes[0] / 2 / tile.across * unit_);
  }
  once = tile.splits > 1 || (tiles <= hopper_multiprocessors && !by_groups && !keeps_columns);

  const int64_t stage_bytes = int64_t{row_bytes} * (tile.rows + tile.columns);
  const int64_t result_bytes = size_of(handover.type) * tile.rows * (tile.columns + 8);
  stages = std::min(most_stages, (room_for_tiles - (once ? 0 : result_bytes)) / stage_bytes);
  scratch_at =
      once ? std::max(stages * stage_bytes, result_bytes) : stages * stage_bytes + result_bytes;

  const bool can_split =
      tile.across == 1 && tile.splits <= steps && product.groups == Groups::none && !keeps_columns;
  is_possible = stages >= 3 && columns % 64 == 0 && most_blocks_ > 0 &&
                (tile.splits == 1 || can_split) && (tile.across == 1 || !by_groups) &&
                (product.batch == 1 || !keeps_columns);
}

int64_t Staging::shared_bytes() const {
  return scratch_at + other_shared_bytes;
}

int Staging::blocks(int multiprocessors) const {
  const int64_t at_once = std::max(unit_, multiprocessors / unit_ * unit_);
  return static_cast<int>(once ? tiles : std::min(most_blocks_, at_once));
}

std::vector<MappedFactor> mapped_factors(const Loop& loop) {
  const Staging staging(loop);
  const Product& product = staging.product;
  const auto bytes = static_cast<int>(size_of(product.left->type));
  const int terms = row_bytes / bytes;
  const auto boxes = [&](const View& factor, bool along_depth, int64_t outer, int length,
                         int blocks) {
    const int64_t leading = std::max(factor.strides.back(), factor.strides.rbegin()[1]);
    const bool is_batch = factor.sizes.size() == 3;
    TensorBoxes made{bytes,
                     {along_depth ? product.depth : outer, along_depth ? outer : product.depth,
                      is_batch ? factor.sizes[0] : 1},
                     {leading, is_batch ? batch_stride(factor) : leading},
                     {terms, (along_depth ? length : terms) / blocks}};
    if (product.groups == Groups::depth) made.sizes = {outer, terms, product.depth};
    return made;
  };
  const View& left = product.left->view;
  std::vector<MappedFactor> all{{product.left}};
  if (product.windows) {
    const auto& [down, across] = *product.windows;
    all[0].form =
        TensorWindows{bytes,
                      {left.sizes[3], left.sizes[2], left.sizes[1], left.sizes[0]},
                      {left.strides[2], left.strides[1], left.strides[0]},
                      {across.corner(0), down.corner(0)},
                      {last_corner(across, left.sizes[2]), last_corner(down, left.sizes[1])},
                      {across.stride, down.stride}};
  } else {
    all[0].form = boxes(left, product.left_along_depth(), product.rows, loop.tile.rows, 1);
  }
  for (const Instruction* right : product.rights) {
    all.push_back({right, boxes(right->view, product.right_along_depth(), loop.columns,
                                staging.columns, loop.tile.across)});
  }
  return all;
}

}  // namespace stepgraph::loops
