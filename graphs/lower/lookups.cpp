// Calls that go by indices: rows of a table, or one element of each row.
#include <algorithm>

#include "stepgraph/graphs/lower/rules.h"

namespace stepgraph::lower {
namespace {

void embedding(Site& site) {
  const View& indices = site.tensor(1);
  Builder& builder = site.add_loop(site.result(), only(site.result(), -1));
  const Value row = builder.load(unsqueezed(indices, indices.sizes.size()));
  builder.store(site.result(), builder.gather(site.tensor(0), row));
}

// Has `add` add rows to a table with atomics, which need no sort. In 16 bits those would round at
// each, so they go to a float32 copy, if that is not much more work than the rows are. Without a
// `start` the table begins as zeros.
void add_rows(Site& site, const View* start, const View& rows,
              const std::function<void(const View&)>& add) {
  constexpr int64_t most_copied_for_each = 4;
  const View& table = site.result();
  const bool is_narrow = loops::is_half(table.dtype);
  need(!site.node().math.deterministic && loops::is_floating(table.dtype) &&
       distinct_elements(table) == table.numel() &&
       (!is_narrow || table.numel() <= most_copied_for_each * rows.numel()));
  const View sums = is_narrow ? site.temporary(DType::f32, table.sizes) : table;
  if (start == nullptr) {
    fill(site, sums, 0);
  } else if (is_narrow || !start->written) {
    copy(site, sums, *start);
  }
  add(sums);
  if (is_narrow) copy(site, table, sums);
}

void embedding_backward(Site& site) {
  const View& gradient = site.tensor(0);
  const View rows = unsqueezed(site.tensor(1), site.tensor(1).sizes.size());
  need(!site.flag(4) && gradient.sizes.size() == rows.sizes.size());
  add_rows(site, nullptr, gradient, [&](const View& table) {
    Builder& builder = site.add_loop(gradient, only(gradient, -1));
    const Value row = builder.load(rows);
    builder.scatter_add(table, row, builder.load(gradient),
                        apply(Op::ne, {row, row.like(site.number(3))}));
  });
}

// Whole rows of a table, which lie along one of its dimensions, and the tensor that has a row for
// each index. In that one, the index's dimensions stand in place of the table's one.
class RowLookup {
 public:
  RowLookup(Site& site, const View& table, size_t along, View index, const View& rows)
      : table_(table), builder_(start(site, along, index.sizes.size(), rows)) {
    need(index.dtype == DType::i64 || index.dtype == DType::i32);
    std::vector<int> order = memory_order(rows);
    std::erase_if(order, [&](int i) { return i - along < index.sizes.size(); });
    for (int& i : order)
      i = i < static_cast<int>(along) ? i : i + 1 - static_cast<int>(index.sizes.size());
    const View one = coalesced(permuted(table, order));
    need(one.sizes.size() == 1 && one.numel() == builder_.loop().columns);
    table_.sizes = {table.sizes[along], one.sizes[0]};
    table_.strides = {table.strides[along], one.strides[0]};

    for (size_t i = along + 1; i < table.sizes.size(); ++i)
      index = unsqueezed(index, index.sizes.size());
    row_ = builder_.load(index);
  }

  /// An index below 0 then counts from the end.
  RowLookup& wrapping() {
    row_ = where(above(row_.like(0), row_), row_ + static_cast<double>(table_.sizes[0]), row_);
    return *this;
  }

  void gather_into(const View& rows) const { builder_.store(rows, builder_.gather(table_, row_)); }

  void add(const View& rows, double factor = 1) const {
    builder_.scatter_add(table_, row_, builder_.load(rows) * factor,
                         builder_.constant(1, DType::boolean));
  }

 private:
  static Builder& start(Site& site, size_t along, size_t indexed, const View& rows) {
    std::vector<bool> in_row(rows.sizes.size(), true);
    need(along + indexed <= in_row.size());
    std::fill_n(in_row.begin() + static_cast<ptrdiff_t>(along), indexed, false);
    constexpr int64_t few = 1 << 20;  // elements, which may as well be read across their memory
    need(has_rows_along(rows, in_row) || distinct_elements(rows) < rows.numel() ||
         rows.numel() <= few);
    return site.add_loop(rows, in_row);
  }

  View table_;
  Builder& builder_;
  Value row_;
};

size_t named_dimension(const Site& site) {
  return dimension(site.integer(1), site.tensor(0).sizes.size());
}

void index_select(Site& site) {
  need(site.tensor(2).sizes.size() == 1);
  RowLookup(site, site.tensor(0), named_dimension(site), site.tensor(2), site.result())
      .gather_into(site.result());
}

void index_add(Site& site) {
  need(site.tensor(2).sizes.size() == 1);
  add_rows(site, &site.tensor(0), site.tensor(3), [&](const View& sums) {
    RowLookup(site, sums, named_dimension(site), site.tensor(2), site.tensor(3))
        .add(site.tensor(3), site.number(4));
  });
}

// The one index of `tensor[:, index]`, and its dimension.
std::pair<View, size_t> only_index(const Site& site) {
  const auto* indices = site.node().arguments[1].get<Argument::List>();
  const auto is_given = [](const Argument& each) { return each.get<View>() != nullptr; };
  const auto is_number = [](const Argument& each) { return each.get<HostScalar>() != nullptr; };
  need(indices != nullptr && std::ranges::count_if(*indices, is_given) == 1 &&
       std::ranges::none_of(*indices, is_number));
  const auto found = std::ranges::find_if(*indices, is_given);
  return {*found->get<View>(), found - indices->begin()};
}

void index_tensor(Site& site) {
  const auto [index, along] = only_index(site);
  RowLookup(site, site.tensor(0), along, index, site.result())
      .wrapping()
      .gather_into(site.result());
}

void index_put(Site& site) {
  const auto [index, along] = only_index(site);
  std::vector<int64_t> sizes = site.tensor(0).sizes;
  const auto place = sizes.erase(sizes.begin() + static_cast<ptrdiff_t>(along));
  sizes.insert(place, index.sizes.begin(), index.sizes.end());
  const std::optional<View> rows = expanded(site.tensor(2), sizes);
  need(site.flag(3) && rows && rows->dtype == site.result().dtype);
  add_rows(site, &site.tensor(0), *rows, [&, index = index, along = along](const View& sums) {
    RowLookup(site, sums, along, index, *rows).wrapping().add(*rows);
  });
}

// The index of a gather or a scatter, if it is a vector that has been expanded over whole rows.
std::optional<View> repeated_index(const Site& site) {
  const View& index = site.tensor(2);
  const size_t along = named_dimension(site);
  for (size_t i = 0; i < index.sizes.size(); ++i) {
    const bool repeats = index.sizes[i] == 1 || index.strides[i] == 0;
    if (i != along && (!repeats || index.sizes[i] != site.tensor(0).sizes[i])) return std::nullopt;
  }
  if (index.sizes.empty() || index.sizes[along] == 1) return std::nullopt;
  return permuted(index, {static_cast<int>(along)});
}

// The dimension of a gather or a scatter that has one index for each row along it.
std::vector<bool> indexed_rows(const Site& site) {
  const View& tensor = site.tensor(0);
  std::vector<bool> marked = only(tensor, site.integer(1));
  std::vector<int64_t> sizes = tensor.sizes;
  sizes[dimension(site.integer(1), sizes.size())] = 1;
  need(site.tensor(2).sizes == sizes && has_rows_along(tensor, marked));
  return marked;
}

Value checked_index(const Site& site, Builder& builder) {
  const Value index = builder.load(site.tensor(2));
  builder.require(builder.is_column(index));
  return index;
}

void gather(Site& site) {
  if (const std::optional<View> index = repeated_index(site)) {
    return RowLookup(site, site.tensor(0), named_dimension(site), *index, site.result())
        .gather_into(site.result());
  }
  Builder& builder = site.add_loop(site.tensor(0), indexed_rows(site));
  const Value index = checked_index(site, builder);
  builder.store(site.result(), pick(builder.load(site.tensor(0)), index));
}

// It writes whole rows, which lets it join the zeros before it and what reads them.
Rule scatter(bool adds) {
  return [=](Site& site) {
    if (const std::optional<View> index = adds ? repeated_index(site) : std::nullopt) {
      need(site.tensor(3).sizes == site.tensor(2).sizes);
      return add_rows(site, &site.tensor(0), site.tensor(3), [&](const View& sums) {
        RowLookup(site, sums, named_dimension(site), *index, site.tensor(3)).add(site.tensor(3));
      });
    }
    need(loops::is_floating(site.result().dtype));
    Builder& builder = site.add_loop(site.result(), indexed_rows(site));
    const Value old = builder.load(site.tensor(0));
    const View* source = site.node().arguments[3].get<View>();
    need(source == nullptr || source->sizes == site.tensor(2).sizes);
    const Value given = source != nullptr ? builder.load(*source) : old.like(site.number(3));
    const Value index = checked_index(site, builder);
    builder.store(site.result(),
                  where(apply(Op::eq, {builder.column(), index}), adds ? old + given : given, old));
  };
}

const RegisterRules lookup_table({
    {"embedding", embedding},
    {"embedding_dense_backward", embedding_backward},
    {"gather", gather},
    {"index.Tensor", index_tensor},
    {"index_add", index_add},
    {"index_put", index_put},
    {"_index_put_impl", index_put},
    {"index_select", index_select},
    {"scatter.src", scatter(false)},
    {"scatter.value", scatter(false)},
    {"scatter_add", scatter(true)},
});

}  // namespace
}  // namespace stepgraph::lower
