// Calls that go by indices: rows of a table, or one element of each row.
#include "stepgraph/graphs/lower/rules.h"

namespace stepgraph::lower {
namespace {

void embedding(Site& site) {
  const View& indices = site.tensor(1);
  Builder& builder = site.add_loop(site.result(), only(site.result(), -1));
  const Value row = builder.load(unsqueezed(indices, indices.sizes.size()));
  builder.store(site.result(), builder.gather(site.tensor(0), row));
}

// Atomic additions need no sort. In 16 bits they would round at each, where ATen rounds once.
void embedding_backward(Site& site) {
  const View& gradient = site.tensor(0);
  const View& table = site.result();
  const View rows = unsqueezed(site.tensor(1), site.tensor(1).sizes.size());
  need(!site.node().math.deterministic && !site.flag(4) &&
       table.dtype == loops::widened(table.dtype) && gradient.sizes.size() == rows.sizes.size());
  fill(site, table, 0);
  Builder& builder = site.add_loop(gradient, only(gradient, -1));
  const Value row = builder.load(rows);
  builder.scatter_add(table, row, builder.load(gradient),
                      apply(Op::ne, {row, row.like(site.number(3))}));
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
  Builder& builder = site.add_loop(site.tensor(0), indexed_rows(site));
  const Value index = checked_index(site, builder);
  builder.store(site.result(), pick(builder.load(site.tensor(0)), index));
}

// It writes whole rows, which lets it join the zeros before it and what reads them.
Rule scatter(bool adds) {
  return [=](Site& site) {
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
    {"scatter.src", scatter(false)},
    {"scatter.value", scatter(false)},
    {"scatter_add", scatter(true)},
});

}  // namespace
}  // namespace stepgraph::lower
