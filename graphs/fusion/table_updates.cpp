// Most rows of a large embedding table have a gradient of 0, and the indices tell which before
// backward starts. One call updates those meanwhile. Only the other rows' gradient is ever zeroed
// or read, and a second call updates them.
#include <algorithm>
#include <array>
#include <map>

#include "stepgraph/graphs/fusion/fusion.h"
#include "stepgraph/graphs/fusion/update_parts.h"
#include "stepgraph/graphs/loops/kernel.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace fusion;
using own_calls::list_at;
using own_calls::Update;
using own_calls::UpdateRows;

constexpr int64_t least_table_bytes = int64_t{8}
                                      << 20;  // of all tables: less is not worth more launches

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

class Splitter {
 public:
  explicit Splitter(const Program& program) : program_(program), rewriter_(program) {}

  Program run() && {
    int floor = -1;  // no update may pass a call that can fail the step
    for (int entry = 0; entry < rewriter_.size(); ++entry) {
      const Entry& own = rewriter_[entry];
      const bool checks = own.loop && (own.loop->has(Op::require) || own.loop->has(Op::gather));
      if (own.node.effect != Effect::none || own.node.fence || checks) floor = entry;
      if (is_unconditional_update(own.node)) split(entry, floor);
    }
    std::vector<Node> nodes;
    for (int entry = 0; entry < rewriter_.size(); ++entry) {
      if (!replaced_.contains(entry)) nodes.push_back(std::move(program_.nodes[entry]));
      std::ranges::move(insertions_[entry], std::back_inserter(nodes));
    }
    program_.nodes = std::move(nodes);
    return std::move(program_);
  }

 private:
  void split(int entry, int floor) {
    const Node& update = rewriter_[entry].node;
    const int coefficients = own_calls::view_at(update, Update::coefficients).buffer;
    const int advance = advance_of(rewriter_, update);
    if (may_skip(rewriter_[advance].node) || rewriter_.users(coefficients).size() != 2) return;
    floor = std::max(floor, ready_after(rewriter_, rewriter_[advance].node, advance, -1));

    std::vector<Table> tables;
    std::vector<size_t> others;
    int64_t bytes = 0;
    int first_scatter = entry;
    for (size_t i = 0; i < list_at(update, Update::parameters).size(); ++i) {
      const std::optional<Table> table = table_of(rewriter_, update, i);
      if (!table || 2 * (tables.size() + 1) > loops::most_operands) {
        others.push_back(i);
        continue;
      }
      Node rest = part_of(update, {i});
      rest.arguments[Update::coefficients] = {};
      floor = std::max({floor, ready_after(rewriter_, rest, entry, table->gradient.buffer),
                        rewriter_.last_conflict({table->indices}, table->scatter)});
      first_scatter = std::min(first_scatter, table->scatter);
      bytes += table->gradient.bytes();
      tables.push_back(*table);
    }
    if (bytes < least_table_bytes || floor < 0 || floor >= first_scatter) return;

    replaced_.insert({advance, entry});
    insertions_[std::min(floor, advance)].push_back(rewriter_[advance].node);
    const Argument::List marks = mark(tables, update, insertions_[floor]);
    const auto [zero, unmarked, marked] = row_calls(update, tables, marks);
    insertions_[floor].push_back(zero);
    insertions_[floor].push_back(unmarked);
    if (!others.empty()) insertions_[entry].push_back(part_of(update, others));
    int last_scatter = 0;
    for (const Table& table : tables) {
      replaced_.insert(table.fill);
      last_scatter = std::max(last_scatter, table.scatter);
    }
    insertions_[last_scatter].push_back(marked);
  }

  // Adds the calls that count each row's lookups, and returns each table's counts.
  Argument::List mark(const std::vector<Table>& tables, const Node& update,
                      std::vector<Node>& calls) {
    int64_t rows = 0;
    for (const Table& table : tables) rows += table.gradient.sizes[0];
    const View all =
        contiguous_view(static_cast<int>(program_.buffers.size()), DType::f32, {rows, 1});
    program_.buffers.push_back({.bytes = all.bytes()});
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

  static std::array<Node, 3> row_calls(const Node& update, const std::vector<Table>& tables,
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

  Program program_;
  Rewriter rewriter_;
  std::set<int> replaced_;
  std::map<int, std::vector<Node>> insertions_;  // by the entry that they follow
};

}  // namespace

Program split_table_updates(Program program) {
  if (has_collectives(program) || !loops::mentions(program, Op::scatter_add)) return program;
  return Splitter(program).run();
}

const RegisterPass table_updates_pass("table-updates", [](Program p, const PassOptions& options) {
  return options.keep_scopes ? p : split_table_updates(std::move(p));
});

}  // namespace stepgraph
