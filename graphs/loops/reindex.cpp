#include "stepgraph/graphs/loops/reindex.h"

#include <algorithm>

namespace stepgraph::loops {
namespace {

class Unroller {
 public:
  Unroller(const Loop& loop, int64_t pieces, int64_t inner)
      : loop_(loop),
        inner_(inner),
        cuts_rows_(loop.columns > 0 && inner % loop.columns != 0),
        result_{.elements = loop.elements / pieces, .columns = loop.columns},
        pieces_(pieces, loop),
        numbers_(pieces) {
    if (cuts_rows_) result_.columns = inner > 1 ? inner : 0;
  }

  std::optional<Loop> run() && {
    const int64_t period = std::ssize(pieces_) * inner_;
    const bool needs_whole_rows = loop_.has(Op::gather) || loop_.has(Op::scatter_add) ||
                                  loop_.has(Op::pick) || (inner_ == 1 && loop_.has(Op::column_sum));
    if (loop_.elements % period != 0 || loop_.tile.rows > 0 ||
        (cuts_rows_ && (loop_.columns != period || needs_whole_rows))) {
      return std::nullopt;
    }
    View counts{.sizes = {loop_.elements / period, inner_}, .strides = {period, 1}};
    for (Loop& piece : pieces_) {
      if (!piece.change_places([&](const View& view) { return composed(counts, view); }))
        return std::nullopt;
      counts.offset += inner_;
    }
    for (int value = 0; value < std::ssize(loop_.values); ++value) add_value(value);
    add_effects();
    result_.prune();
    return is_sound(result_) ? std::optional(std::move(result_)) : std::nullopt;
  }

 private:
  // Of the pieces' copies of the value that `user` takes.
  int total(const Instruction& user) {
    const int value = user.arguments[0];
    int sum = numbers_[0][value];
    for (size_t i = 1; i < numbers_.size(); ++i) {
      sum = result_.add({user.op == Op::row_max ? Op::maximum : Op::add,
                         widened(user.type),
                         {sum, numbers_[i][value]}});
    }
    return sum;
  }

  int column_of_piece(size_t piece) {
    const int first = result_.add(
        {.type = DType::i64, .number = static_cast<double>(piece) * static_cast<double>(inner_)});
    if (inner_ == 1) return first;
    return result_.add({Op::add, DType::i64, {result_.add({Op::column, DType::i64}), first}});
  }

  void add_value(int number) {
    for (size_t i = 0; i < pieces_.size(); ++i) {
      Instruction value = pieces_[i].values[number];
      if (cuts_rows_ && is_row_reduction(value.op)) {
        value.arguments = {total(value)};
        numbers_[i].push_back(inner_ == 1 ? value.arguments[0] : result_.add(std::move(value)));
      } else if (cuts_rows_ && value.op == Op::column) {
        numbers_[i].push_back(column_of_piece(i));
      } else {
        for (int& argument : value.arguments) argument = numbers_[i][argument];
        numbers_[i].push_back(result_.add(std::move(value)));
      }
    }
  }

  // Pieces of a row share out its column sums. Whole rows add to the same ones.
  void add_effects() {
    for (int64_t i = 0; i < std::ssize(pieces_); ++i) {
      std::vector<Instruction>& effects = pieces_[i].effects;
      for (Instruction& effect : effects) {
        if (effect.op != Op::column_sum) continue;
        if (cuts_rows_) {
          effect.view = narrowed(effect.view, 1, i * inner_, inner_);
        } else if (i == 0) {
          result_.effects.push_back({effect.op, effect.type, {total(effect)}, 0, effect.view});
        }
      }
      if (!cuts_rows_) std::erase_if(effects, [](auto& one) { return one.op == Op::column_sum; });
      result_.add_effects(pieces_[i], numbers_[i]);
    }
  }

  const Loop& loop_;
  int64_t inner_;
  bool cuts_rows_;
  Loop result_;
  std::vector<Loop> pieces_;
  std::vector<std::vector<int>> numbers_;  // of each piece's values, in the result
};

}  // namespace

std::optional<View> counts_in(const View& whole, const View& part) {
  const std::vector<int64_t> units = contiguous_strides(whole.sizes);
  const std::vector<int> axes = index_range(0, std::ssize(units));
  View counts;
  for (size_t i = part.sizes.size(); i-- > 0;) {
    for (int64_t size = part.sizes[i], stride = part.strides[i]; size > 1;) {
      const auto axis = std::ranges::find_if(axes, [&](int each) {
        return whole.strides[each] <= stride && stride < whole.strides[each] * whole.sizes[each];
      });
      if (axis == axes.end() || stride % whole.strides[*axis] != 0) return std::nullopt;
      const int64_t step = stride / whole.strides[*axis];
      const int64_t taken = std::min(size, whole.sizes[*axis] / step);
      if (taken < 2 || size % taken != 0) return std::nullopt;
      counts.sizes.insert(counts.sizes.begin(), taken);
      counts.strides.insert(counts.strides.begin(), step * units[*axis]);
      size /= taken;
      stride *= taken;
    }
  }
  return coalesced(counts);
}

std::optional<Loop> reordered(Loop loop, const View& order) {
  const bool keeps_rows =
      loop.columns <= 1 || (order.strides.back() == 1 && order.sizes.back() % loop.columns == 0);
  if (!keeps_rows || loop.tile.rows > 0 ||
      !loop.change_places([&](const View& view) { return composed(order, view); })) {
    return std::nullopt;
  }
  return loop;
}

std::optional<Loop> unrolled(const Loop& loop, int64_t pieces, int64_t inner) {
  return Unroller(loop, pieces, inner).run();
}

}  // namespace stepgraph::loops
