// Most rows of a large embedding table have a gradient of 0, and the indices tell which before
// backward starts. One call updates those meanwhile. Only the other rows' gradient is ever zeroed
// or read, and a second call updates them.
#include <algorithm>
#include <array>

#include "stepgraph/graphs/fusion/update_parts.h"
#include "stepgraph/graphs/loops/kernel.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace fusion;
using own_calls::list_at;
using own_calls::Update;
using own_calls::UpdateRows;

// Of all tables: less is not worth more launches.
constexpr int64_t least_table_bytes = int64_t{8} << 20;

struct Table {
  size_t parameter = 0;
  View gradient;
  View indices;
  int fill = 0;
  int scatter = 0;
};

bool only_zeroes(const std::optional<Loop>& loop, const View& view) {
  return loop && loop->effects.size() == 1 && loop->effects[0].op == Op::store &&
         loop->effects[0].view == coalesced(view) &&
         loop->values[loop->effects[0].arguments[0]].op == Op::constant &&
         loop->values[loop->effects[0].arguments[0]].number == 0;
}

// Its gradient is zeros, to which one loop adds at most half as many rows.
std::optional<Table> table_of(const Rewriter& rewriter, const Node& update, size_t i) {
  const View& weights = *list_at(update, Update::parameters)[i].get<View>();
  const View& gradient = *list_at(update, Update::gradients)[i].get<View>();
  const Argument::List& copies = list_at(update, Update::copies);
  const std::set<int>& users = rewriter.users(gradient.buffer);
  if (weights.dtype != DType::f32 || weights.sizes.size() != 2 || weights.sizes[1] % 4 != 0 ||
      weights.strides != contiguous_strides(weights.sizes) ||
      !rewriter.is_private(gradient.buffer) || users.size() != 3 ||
      (!copies.empty() && copies[i].get<View>() != nullptr)) {
    return std::nullopt;
  }
  Table table{.parameter = i,
              .gradient = gradient,
              .fill = *users.begin(),
              .scatter = *std::next(users.begin())};
  const std::optional<Loop>& loop = rewriter[table.scatter].loop;
  const auto is_own = [&](const Touch& touch) { return touch.view.buffer == gradient.buffer; };
  if (!only_zeroes(rewriter[table.fill].loop, gradient) || !loop ||
      std::ranges::count_if(rewriter[table.scatter].touches, is_own) != 1) {
    return std::nullopt;
  }
  for (const Instruction& effect : loop->effects) {
    if (effect.op != Op::scatter_add || effect.view != gradient) continue;
    const Instruction& index = loop->values[effect.arguments[0]];
    if (index.op != Op::load || 2 * loop->rows() > weights.sizes[0]) break;
    table.indices = split_at(index.view, loop->columns)->rows;
    return table;
  }
  return std::nullopt;
}

// Adds the calls that count each row's lookups, and returns each table's counts.
Argument::List mark_rows(Program& program, const std::vector<Table>& tables, const Node& update,
                         std::vector<Node>& calls) {
  int64_t rows = 0;
  for (const Table& table : tables) rows += table.gradient.sizes[0];
  const View all = program.add_temporary(DType::f32, {rows, 1});
  lower::Builder zeros(all);
  zeros.store(all, zeros.constant(0, DType::f32));
  calls.push_back(loops::make_call({zeros.loop()}, update));

  Argument::List marks;
  std::vector<Loop> counting;
  rows = 0;
  for (const Table& table : tables) {
    const View own = narrowed(all, 0, rows, table.gradient.sizes[0]);
    rows += own.sizes[0];
    lower::Builder b({table.indices.numel()}, {0}, 1);
    b.scatter_add(own, b.load_in_order(table.indices), b.constant(1, DType::f32),
                  b.constant(1, DType::boolean));
    counting.push_back(b.loop());
    marks.push_back({own});
  }
  calls.push_back(loops::make_call(counting, update));
  return marks;
}

std::array<Node, 3> row_calls(const Node& update, const std::vector<Table>& tables,
                              const Argument::List& marks) {
  std::vector<size_t> chosen;
  double all = 0;
  double looked_up = 0;
  for (const Table& table : tables) {
    chosen.push_back(table.parameter);
    all += static_cast<double>(table.gradient.numel());
    looked_up += static_cast<double>(table.indices.numel() * table.gradient.sizes[1]);
  }
  Node marked = part_of(update, chosen);
  const std::vector<Argument> part = std::move(marked.arguments);
  marked.op = UpdateRows::op;
  marked.arguments = {part[Update::parameters],   part[Update::gradients], part[Update::moments],
                      part[Update::coefficients], part[Update::rows],      {marks},
                      part[Update::rule],         {looked_up / all}};
  Node unmarked = marked;
  unmarked.arguments[UpdateRows::gradients] = {Argument::List()};
  unmarked.arguments[UpdateRows::share] = {1 - looked_up / all};
  Node zero = marked;
  zero.op = UpdateRows::zero_op;
  zero.arguments = {part[Update::gradients]};
  change_each_view(zero.arguments, [](View& view) { view.written = true; });
  zero.arguments.insert(zero.arguments.end(), {{marks}, {looked_up / all}});
  return {zero, unmarked, marked};
}

void split_tables(Program& program, const Rewriter& rewriter, int entry, int floor,
                  Splice& splice) {
  const Node& update = rewriter[entry].node;
  const int coefficients = own_calls::view_at(update, Update::coefficients).buffer;
  const int advance = advance_of(rewriter, update);
  if (may_skip(rewriter[advance].node) || rewriter.users(coefficients).size() != 2) return;
  floor = std::max(floor, ready_after(rewriter, rewriter[advance].node, advance, -1));

  std::vector<Table> tables;
  std::vector<size_t> others;
  int64_t bytes = 0;
  int first_scatter = entry;
  for (size_t i = 0; i < list_at(update, Update::parameters).size(); ++i) {
    const std::optional<Table> table = table_of(rewriter, update, i);
    if (!table || 2 * (tables.size() + 1) > loops::most_operands) {
      others.push_back(i);
      continue;
    }
    Node rest = part_of(update, {i});
    rest.arguments[Update::coefficients] = {};
    floor = std::max({floor, ready_after(rewriter, rest, entry, table->gradient.buffer),
                      rewriter.last_conflict({table->indices}, table->scatter)});
    first_scatter = std::min(first_scatter, table->scatter);
    bytes += table->gradient.bytes();
    tables.push_back(*table);
  }
  if (bytes < least_table_bytes || floor < 0 || floor >= first_scatter) return;

  splice.replaced.insert({advance, entry});
  splice.insertions[std::min(floor, advance)].push_back(rewriter[advance].node);
  const Argument::List marks = mark_rows(program, tables, update, splice.insertions[floor]);
  const auto [zero, unmarked, marked] = row_calls(update, tables, marks);
  splice.insertions[floor].push_back(zero);
  splice.insertions[floor].push_back(unmarked);
  if (!others.empty()) splice.insertions[entry].push_back(part_of(update, others));
  int last_scatter = 0;
  for (const Table& table : tables) {
    splice.replaced.insert(table.fill);
    last_scatter = std::max(last_scatter, table.scatter);
  }
  splice.insertions[last_scatter].push_back(marked);
}

// Updates the rows of embedding tables that a step does not look up beside that step's other work.
Program split_table_updates(Program program, const PassOptions& options) {
  if (options.keep_scopes || has_collectives(program) || !loops::mentions(program, Op::scatter_add))
    return program;
  const Rewriter rewriter(program);
  Splice splice;
  int floor = -1;  // no update may pass a call that can fail the step
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    const Entry& own = rewriter[entry];
    const bool checks = own.loop && (own.loop->has(Op::require) || own.loop->has(Op::gather));
    if (own.node.effect != Effect::none || own.node.fence || checks) floor = entry;
    if (is_unconditional_update(own.node)) split_tables(program, rewriter, entry, floor, splice);
  }
  return spliced(std::move(program), std::move(splice));
}

const RegisterPass table_updates_pass("table-updates", split_table_updates);

}  // namespace
}  // namespace stepgraph
