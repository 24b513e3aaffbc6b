#include "stepgraph/trainer/data/sources/arrange.h"

#include <algorithm>

#include <fmt/format.h>

#include "stepgraph/trainer/data/sources/table_dataset.h"
#include "stepgraph/trainer/stepfile/names.h"

namespace stepgraph {
namespace {

using Names = std::vector<std::string>;
using sources::RowDataset;
using sources::TableDataset;

struct Matcher {
  // `may_be_renamed` is for names that change with a file's name or with the task. New ones are
  // then in no doubt unless a known one has moved. Returns nothing if all stay where they are.
  std::vector<size_t> order(const Names& trained, const Names& given, std::string_view what,
                            bool may_be_renamed) const {
    if (trained.empty() || given.empty()) return {};
    const auto places = match_names(trained, given);
    std::vector<bool> known(given.size());
    bool moved = false;
    for (size_t i = 0; i < places.size(); ++i) {
      if (places[i]) known[*places[i]] = true;
      moved = moved || places[i].value_or(i) != i;
    }
    const size_t missing = std::ranges::find(places, std::optional<size_t>()) - places.begin();
    size_t unknown = std::ranges::find(known, false) - known.begin();
    if (strict && (moved || !may_be_renamed)) {
      if (missing < trained.size())
        refuse(fmt::format("it was trained with the {} {:?}, which the data lacks. Add it", what,
                           trained[missing]));
      if (unknown < given.size())
        refuse(fmt::format("it was trained without the {} {:?}. List that in data.ignore", what,
                           given[unknown]));
    }
    if (trained.size() != given.size()) return {};

    std::vector<size_t> order;
    order.reserve(places.size());
    for (const std::optional<size_t>& place : places) {
      while (!place && known[unknown]) ++unknown;
      order.push_back(place ? *place : unknown++);
    }
    if (missing < trained.size() && trained.size() > 1) {
      notes.push_back(
          fmt::format("New names are matched by their order: the {} {:?} stands for {:?}.", what,
                      given[order[missing]], trained[missing]));
    }
    if (!moved) return {};
    notes.push_back(
        fmt::format("The {}s are matched by name, and keep the checkpoint's order.", what));
    return order;
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw InputError(
        where,
        why + ", or start from the weights that fit, with `weights: {file: ..., strict: false}`.");
  }

  bool strict;
  const Location& where;
  std::vector<std::string>& notes;
};

// What does not fit is an error if `strict`. Otherwise the table is another task's, and keeps its
// own.
void follow_table(TableDataset& table, const BatchLayout& trained, bool strict,
                  std::vector<std::string>& notes) {
  const auto follows = [&](const auto& change) {
    try {
      change();
      return true;
    } catch (const InputError&) {
      if (strict) throw;
      return false;
    }
  };
  const BatchLayout& own = table.layout();
  const Field& input = trained.inputs[0];
  const auto places = match_names(input.columns, own.inputs[0].columns);
  // A few columns may have got new names. With more, it is another table.
  const bool same_columns =
      places.size() == own.inputs[0].columns.size() &&
      2 * std::ranges::count(places, std::optional<size_t>()) <= std::ssize(places);
  const bool differs = input.encoding != own.inputs[0].encoding;
  const auto encode = [&] { table.encode_as(input.encoding); };
  if (same_columns && (strict || !input.encoding.empty()) && follows(encode)) {
    if (differs)
      notes.emplace_back(
          "The columns keep the checkpoint's categories, fills and scales, whatever `standardize` "
          "and these rows would give.");
  } else if (differs) {
    notes.emplace_back(
        "The columns get their own categories, fills and scales, and not those that the weights "
        "were trained with.");
  }
  if (!own.target || !trained.target || own.target->labels == trained.target->labels) return;
  if (own.target->shape != trained.target->shape ||
      own.target->classes.has_value() != trained.target->classes.has_value())
    return;
  // A new task may have only some of the classes, and a model that is just as wide.
  const bool may_fit = strict || own.target->labels.size() == trained.target->labels.size();
  if (may_fit && follows([&] { table.label_as(trained.target->labels); })) return;
  notes.emplace_back("The labels are not numbered as the checkpoint's classes were.");
}

}  // namespace

Arranged arrange_like(std::shared_ptr<Dataset> dataset, const BatchLayout& trained, bool strict,
                      const Location& where) {
  const auto* rows = dynamic_cast<const RowDataset*>(dataset.get());
  if (rows == nullptr) return {std::move(dataset)};
  Arranged arranged{dataset};
  const Matcher match{strict, where, arranged.notes};
  const BatchLayout& given = rows->layout();

  arranged.input_order = match.order(input_names(trained), input_names(given), "array", true);
  const auto columns =
      match.order(trained.inputs[0].columns, given.inputs[0].columns, "column", false);
  std::vector<size_t> targets;
  if (trained.target && given.target)
    targets = match.order(trained.target->columns, given.target->columns, "target column", true);
  const std::shared_ptr<RowDataset> copy = rows->copy();
  copy->reorder_inputs(arranged.input_order);
  if (!columns.empty()) copy->reorder_columns(false, columns);
  if (!targets.empty()) copy->reorder_columns(true, targets);
  if (auto* table = dynamic_cast<TableDataset*>(copy.get()))
    follow_table(*table, trained, strict, arranged.notes);
  // A table that has learned what the checkpoint holds must keep that under another split.
  if (copy->layout() != given || !given.inputs[0].encoding.empty()) arranged.dataset = copy;
  return arranged;
}

std::shared_ptr<Dataset> with_split(std::shared_ptr<Dataset> dataset,
                                    std::optional<uint64_t> seed) {
  const auto* rows = dynamic_cast<const RowDataset*>(dataset.get());
  if (rows == nullptr || rows->split_seed() == seed) return dataset;
  std::shared_ptr<RowDataset> copy = rows->copy();
  copy->set_split_seed(seed);
  return copy;
}

std::shared_ptr<Dataset> with_labels_for(std::shared_ptr<Dataset> dataset,
                                         const std::function<int64_t()>& outputs) {
  const auto* table = dynamic_cast<const TableDataset*>(dataset.get());
  const Names classes = table != nullptr ? table->labels_with_gaps() : Names();
  if (classes.empty()) return dataset;
  const int64_t room = outputs();
  if (room >= table->layout().target->classes || room < std::ssize(classes)) return dataset;
  auto copy = std::make_shared<TableDataset>(*table);
  copy->label_as(classes);
  return copy;
}

}  // namespace stepgraph
