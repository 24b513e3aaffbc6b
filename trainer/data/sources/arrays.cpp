// The arrays of .npy and safetensors files, each a field.
#include <algorithm>
#include <limits>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/support/mapped.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/data/sources/sources.h"
#include "stepgraph/trainer/formats/tensor_file.h"
#include "stepgraph/trainer/stepfile/names.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"

namespace stepgraph::sources {
namespace {

constexpr double largest_float = std::numeric_limits<float>::max();
constexpr std::string_view not_finite = "is not a finite float32. Replace it, or remove the row.";

struct Found {
  std::string name;
  at::Tensor values;
  Location where;
};

bool lists(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

std::vector<Found> read_all(const DataSpec& spec) {
  std::vector<Found> all;
  for (const auto& path : spec.files) {
    for (auto& [name, values] : formats::read_tensors(path, spec.files_where)) {
      const Location where{path, 0, fmt::format("array {:?}", name)};
      if (std::ssize(all) == limits::fields) {
        throw InputError(where, fmt::format("there may be at most {} arrays.", limits::fields));
      }
      if (const auto twin = std::ranges::find(all, name, &Found::name); twin != all.end()) {
        throw InputError(where,
                         fmt::format("{} has one of that name too. Rename one, or join them.",
                                     twin->where.file));
      }
      all.push_back({name, values, where});
    }
  }
  return all;
}

void spell_as_found(std::vector<std::string>& names, const std::vector<Found>& all) {
  const auto places = match_names(names, mapped(all, &Found::name));
  for (size_t i = 0; i < names.size(); ++i) {
    if (places[i]) names[i] = all[*places[i]].name;
  }
}

// The inputs that the spec asks for, in its order. One array needs no name.
std::vector<Found> pick_inputs(std::vector<Found> all, const DataSpec& spec) {
  if (all.size() == 1 && spec.inputs.size() == 1) all[0].name = spec.inputs[0];
  std::vector<Found> picked;
  for (const std::string& name : spec.inputs) {
    const auto found = std::ranges::find(all, name, &Found::name);
    if (found == all.end()) {
      throw InputError(spec.files_where,
                       fmt::format("the model's input {:?} is missing. Add a tensor or a .npy file "
                                   "of that name.",
                                   name));
    }
    picked.push_back(*found);
  }
  return picked;
}

std::vector<Found> choose(std::vector<Found> all, const DataSpec& spec) {
  if (!spec.inputs.empty()) return pick_inputs(std::move(all), spec);
  const std::vector<std::string> names = mapped(all, &Found::name);
  for (const auto* named : {&spec.target, &spec.ignore, &spec.ids, &spec.numbers}) {
    for (const std::string& name : *named) {
      if (lists(names, name)) continue;
      throw InputError(named == &spec.target ? spec.target_where : spec.where,
                       fmt::format("the data has no array {:?}. {}", name, suggest(name, names)));
    }
  }
  std::erase_if(all, [&](const Found& found) {
    return lists(spec.ignore, found.name) && !lists(spec.target, found.name);
  });
  if (all.size() <= spec.target.size()) {
    throw InputError(spec.files_where, "no array is left for the input. Add one to `file`.");
  }
  return all;
}

int64_t count_rows(const std::vector<Found>& arrays) {
  for (const auto& [name, values, where] : arrays) {
    if (values.dim() == 0 || values.dim() > limits::dimensions + 1 || values.numel() == 0) {
      throw InputError(where, fmt::format("its shape {} is not that of rows of data. List it in "
                                          "data.ignore, or save it with the rows first.",
                                          format_shape(values.sizes())));
    }
    if (values.size(0) != arrays[0].values.size(0)) {
      throw InputError(where,
                       fmt::format("it has {} rows, and {} has {}. Give all arrays the same "
                                   "rows, or list one in data.ignore.",
                                   values.size(0), arrays[0].where.key, arrays[0].values.size(0)));
    }
  }
  return arrays[0].values.size(0);
}

int64_t classes_of(const Found& array, std::string_view advice) {
  const ValueRule rule = whole_numbers_below(most_classes, advice);
  return static_cast<int64_t>(scan_values(array.values, rule, array.where)) + 1;
}

void take_input(const Found& array, const DataSpec& spec, RowDataset& data) {
  const auto& [name, values, where] = array;
  const bool like_ids = !values.is_floating_point() && values.scalar_type() != at::kByte &&
                        values.scalar_type() != at::kBool;
  if (lists(spec.ids, name) || (like_ids && !lists(spec.numbers, name))) {
    const int64_t classes = classes_of(
        array,
        "is no id, a whole number from 0. If it is an amount, list the array in data.numbers.");
    data.add_input({.name = name, .classes = classes}, values);
    return;
  }
  const bool wide = values.scalar_type() == at::kDouble;
  const double most = largest_float / std::max(std::abs(spec.scale), wide ? 1e-200 : 1);
  if (values.is_floating_point()) scan_values(values, {-most, most, false, not_finite}, where);
  data.add_input({.name = name}, values.dim() == 1 ? values.unsqueeze(1) : values);
}

void take_target(const Found& array, TargetKind kind, RowDataset& data) {
  const auto& [name, values, where] = array;
  if (kind == TargetKind::classes) {
    const int64_t classes = classes_of(array, "is no label. Number the classes from 0.");
    data.set_target(
        {.name = name, .classes = classes}, values.dim() == 2 ? values.squeeze(1) : values,
        [array](int64_t outputs) { check_outputs(array.values, outputs, array.where); });
    return;
  }
  scan_values(values,
              kind == TargetKind::probabilities
                  ? ValueRule{0, 1, false, "is out of range for a probability, which is 0 to 1."}
                  : ValueRule{-largest_float, largest_float, false, not_finite},
              where);
  data.set_target({.name = name}, values);
}

}  // namespace

std::shared_ptr<Dataset> load_arrays(const DataSpec& spec, TargetKind kind, uint64_t seed) {
  std::vector<Found> all = read_all(spec);
  DataSpec spelt = spec;
  for (auto* names : {&spelt.target, &spelt.ignore, &spelt.ids, &spelt.numbers, &spelt.inputs})
    spell_as_found(*names, all);
  const std::vector<Found> arrays = choose(std::move(all), spelt);
  auto data = std::make_shared<RowDataset>(count_rows(arrays), spec, seed, spec.scale);
  for (const Found& array : arrays) {
    if (lists(spelt.target, array.name)) {
      take_target(array, kind, *data);
    } else {
      take_input(array, spelt, *data);
    }
  }
  const auto holds_ids = [](const Field& input) { return input.classes.has_value(); };
  if (spec.scale != 1 && std::ranges::all_of(data->layout().inputs, holds_ids)) {
    throw InputError(spec.where,
                     "`scale` has nothing to multiply, since arrays of whole numbers are ids. "
                     "List those that are amounts in data.numbers.");
  }
  return data;
}

}  // namespace stepgraph::sources
