#include <algorithm>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/trainer/data/csv/table.h"
#include "stepgraph/trainer/data/sources/sources.h"

namespace stepgraph::sources {
namespace {

template <typename T>
at::Tensor to_tensor(const std::vector<T>& values, at::IntArrayRef shape) {
  return at::tensor(values, at::dtype<T>()).view(shape);
}

}  // namespace

std::shared_ptr<Dataset> load_csv(const DataSpec& spec, TargetKind kind, uint64_t seed) {
  csv::Table table = csv::read_table(spec, kind);
  const int64_t rows = std::ssize(table.lines);
  auto data = std::make_shared<RowDataset>(rows, spec, seed);
  data->add_input({.name = "input", .columns = table.input_names},
                  to_tensor(std::exchange(table.inputs, {}), {rows, -1}));
  Field target{.name = "target", .columns = spec.target};
  if (!table.targets.empty()) data->set_target(target, to_tensor(table.targets, {rows, -1}));
  if (table.labels.empty()) return data;

  target.classes = std::ranges::max(table.labels) + 1;
  const at::Tensor values = to_tensor(table.labels, {rows});
  auto refuse = [table = std::move(table), file = spec.files.front(),
                 needed = *target.classes](int64_t classes) {
    const auto& labels = table.labels;
    const auto bad = std::ranges::find_if(labels, [&](int64_t label) { return label >= classes; });
    throw InputError({file, table.lines[bad - labels.begin()], table.label_column},
                     fmt::format("{} Correct the label, or give the model {} outputs.",
                                 out_of_range("label", *bad, classes), needed));
  };
  data->set_target(target, values, std::move(refuse));
  return data;
}

}  // namespace stepgraph::sources
