#include "stepgraph/trainer/data/sources/table_dataset.h"

#include <algorithm>
#include <span>
#include <unordered_map>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/trainer/data/csv/records.h"

namespace stepgraph::sources {
namespace {

template <typename T>
at::Tensor to_tensor(const std::vector<T>& values, at::IntArrayRef shape) {
  return at::tensor(values, at::dtype<T>()).view(shape);
}

std::vector<int64_t> to_vector(const at::Tensor& labels) {
  const at::Tensor whole = labels.to(at::kLong);
  const std::span values(whole.const_data_ptr<int64_t>(), whole.numel());
  return {values.begin(), values.end()};
}

at::Tensor count_each(const at::Tensor& labels, size_t classes) {
  return labels.flatten().to(at::kLong).bincount({}, static_cast<int64_t>(classes));
}

std::string some_of(const std::vector<std::string>& names) {
  const auto shown = std::span(names).first(std::min<size_t>(names.size(), 12));
  return fmt::format("{}{}", fmt::join(shown, ", "), shown.size() < names.size() ? ", ..." : "");
}

}  // namespace

TableDataset::TableDataset(csv::Table table, const DataSpec& spec, uint64_t seed)
    : RowDataset(std::ssize(table.lines), spec, seed),
      standardize_(spec.standardize),
      classes_(table.classes),
      label_column_(table.label_column),
      unlabelled_rows_(table.unlabelled_rows),
      empty_rows_(table.empty_rows) {
  const int64_t rows = std::ssize(table.lines);
  if (table.validation_rows > 0) hold_out_last(table.validation_rows);
  cells_ = {to_tensor(std::exchange(table.inputs, {}), {rows, -1}), table.input_names};
  cells_.words.resize(cells_.names.size());
  for (auto& [column, words] : table.words) cells_.words[column] = std::move(words);
  cells_.place_of = [lines = std::make_shared<const std::vector<int>>(std::move(table.lines)),
                     files = std::array{spec.files.front(), spec.validation_file},
                     first = rows - table.validation_rows](int64_t row) {
    return Location{files[row < first ? 0 : 1], (*lines)[row]};
  };
  add_input({.name = "input", .columns = cells_.names}, cells_.values);
  spec.encoding ? encode_as(*spec.encoding) : learn();

  if (spec.target.empty()) return;
  labels_ =
      table.labels.empty() ? to_tensor(table.targets, {rows, -1}) : to_tensor(table.labels, {rows});
  set_target({.name = "target", .columns = spec.target}, labels_);
  set_labels(labels_, classes_);
}

std::vector<std::string> TableDataset::notes() const {
  std::vector<std::string> all = input_notes_;
  if (unlabelled_rows_ > 0)
    all.push_back(fmt::format("Rows without a label, left out: {}.", unlabelled_rows_));
  if (empty_rows_ > 0)
    all.push_back(fmt::format("Rows with no value at all, which get no answer: {}.", empty_rows_));
  if (!layout_.target || layout_.target->labels.empty()) return all;
  std::vector<std::string> classes = layout_.target->labels;
  const std::vector<int64_t> counts = to_vector(count_each(fields_.back(), classes.size()));
  for (size_t i = 0; i < classes.size(); ++i) classes[i] += fmt::format(" ({})", counts[i]);
  all.push_back(fmt::format("The classes in order, with their rows: {}.", some_of(classes)));
  return all;
}

void TableDataset::set_split_seed(std::optional<uint64_t> seed) {
  RowDataset::set_split_seed(seed);
  if (is_learned_) learn();
}

void TableDataset::reorder_columns(bool of_target, const std::vector<size_t>& order) {
  const at::Tensor places = at::tensor(std::vector<int64_t>(order.begin(), order.end()));
  const auto reordered = [&](const auto& items) {
    return mapped(order, [&](size_t i) { return items[i]; });
  };
  if (of_target) {
    layout_.target->columns = reordered(layout_.target->columns);
    // One-hot columns are classes, which go by their names.
    if (!layout_.target->classes) fields_.back() = labels_ = labels_.index_select(1, places);
    return;
  }
  cells_.values = cells_.values.index_select(1, places);
  cells_.words = reordered(cells_.words);
  layout_.inputs[0].columns = cells_.names = reordered(cells_.names);
  const Encoding& encoding = layout_.inputs[0].encoding;
  set_inputs(encoding.empty() ? encoding : reordered(encoding));
}

void TableDataset::learn() {
  const RowSelection selected = selection(Split::train);
  std::vector<int64_t> training(rows(Split::train));
  for (int64_t i = 0; i < std::ssize(training); ++i)
    training[i] = selected.takes_all() ? i : selected[i];
  set_inputs(learn_encoding(cells_, training, standardize_));
}

void TableDataset::encode_as(const Encoding& trained) {
  set_inputs(trained);
  is_learned_ = false;
}

void TableDataset::set_inputs(const Encoding& encoding) {
  auto [inputs, notes] = encode(cells_, encoding);
  layout_.inputs[0].encoding = encoding;
  layout_.inputs[0].shape = {inputs.size(1)};
  fields_[0] = inputs;
  input_notes_ = std::move(notes);
}

void TableDataset::label_as(const std::vector<std::string>& classes) {
  const auto refuse = [&](int64_t row, const std::string& label) {
    Location where = cells_.place_of(row);
    where.key = label_column_;
    return InputError(
        where, fmt::format("the model has no class {}. It was trained with {}.", csv::quote(label),
                           classes.empty() ? "numbers from 0" : some_of(classes)));
  };
  if (classes.empty()) {
    const bool are_numbers =
        classes_.empty() || classes_ == std::vector<std::string>{"false", "true"};
    if (!are_numbers) throw refuse(0, classes_[labels_[0].item<int64_t>()]);
    set_labels(labels_, {});
    return;
  }
  std::unordered_map<std::string, int64_t> places;
  for (const std::string& name : classes) places.emplace(name, places.size());
  std::vector<int64_t> labels = to_vector(labels_);
  const at::Tensor exact = labels_.to(at::kDouble);
  const double* given = exact.const_data_ptr<double>();
  for (int64_t row = 0; row < std::ssize(labels); ++row) {
    const std::string name = classes_.empty() ? fmt::to_string(given[row]) : classes_[labels[row]];
    if (!places.contains(name)) throw refuse(row, name);
    labels[row] = places[name];
  }
  set_labels(to_tensor(labels, labels_.sizes()).to(labels_.dtype()), classes);
}

void TableDataset::set_labels(const at::Tensor& labels, const std::vector<std::string>& classes) {
  Field& target = *layout_.target;
  target.labels = classes;
  fields_.back() = labels;
  if (labels.is_floating_point()) return;
  target.classes = classes.empty() ? labels.max().item<int64_t>() + 1 : std::ssize(classes);
  refuse_labels_ = [labels, classes, needed = *target.classes, place_of = cells_.place_of,
                    column = label_column_](int64_t outputs) {
    // Among classes by name, a slip of the pen is the rarest.
    const at::Tensor suspects = classes.empty()
                                    ? labels.ge(outputs)
                                    : labels.eq(count_each(labels, classes.size()).argmin());
    const auto row = suspects.view(at::kByte).argmax().item<int64_t>();
    Location where = place_of(row);
    where.key = column;
    const std::string fault =
        classes.empty() ? out_of_range("label", labels[row].item<int64_t>(), outputs)
                        : fmt::format("there are {} classes ({}), and the model has {} outputs.",
                                      needed, some_of(classes), outputs);
    throw InputError(
        where, fmt::format("{} Correct the label, or give the model {} outputs.", fault, needed));
  };
}

std::vector<std::string> TableDataset::labels_with_gaps() const {
  if (!layout_.target || !layout_.target->classes || !layout_.target->labels.empty()) return {};
  std::vector<int64_t> labels = to_vector(labels_);
  std::vector<std::string> different = csv::number_from_zero(labels);
  return std::ssize(different) < *layout_.target->classes ? different : std::vector<std::string>();
}

std::shared_ptr<Dataset> load_csv(const DataSpec& spec, TargetKind kind, uint64_t seed) {
  return std::make_shared<TableDataset>(csv::read_table(spec, kind), spec, seed);
}

}  // namespace stepgraph::sources
