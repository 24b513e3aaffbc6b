#include <algorithm>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include "stepgraph/support/mapped.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/data/sources/sources.h"

namespace stepgraph::sources {
namespace {

constexpr int64_t max_random_bytes = int64_t{4} << 30;

void check_size(int64_t rows, const DataSpec& spec) {
  if (spec.fields.empty()) throw InputError(spec.where, "data.random has no fields. Add one.");
  double bytes = 0;  // which cannot overflow
  for (const RandomField& field : spec.fields) {
    double row_bytes = field.kind == RandomField::Kind::integers ? 8 : 4;
    for (const int64_t size : field.shape) row_bytes *= static_cast<double>(size);
    bytes += row_bytes * static_cast<double>(rows);
    if (bytes <= max_random_bytes) continue;
    throw InputError(field.where,
                     fmt::format("{} rows of random data pass the limit of {}. Use fewer rows "
                                 "or smaller shapes.",
                                 rows, format_bytes(max_random_bytes)));
  }
}

const RandomField* find_target(const DataSpec& spec, TargetKind kind) {
  if (spec.target.empty()) return nullptr;
  const auto field = std::ranges::find(spec.fields, spec.target[0], &RandomField::name);
  if (field == spec.fields.end()) {
    throw InputError(spec.target_where,
                     fmt::format("data.random has no field \"{}\". {}", spec.target[0],
                                 suggest(spec.target[0], mapped(spec.fields, &RandomField::name))));
  }
  if (kind == TargetKind::probabilities && field->kind == RandomField::Kind::normal) {
    throw InputError(field->where, "the loss needs a target from 0 to 1. Make this field binary.");
  }
  return &*field;
}

at::Tensor draw(const RandomField& field, int64_t rows, uint64_t seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  std::vector<int64_t> shape = field.shape;
  shape.insert(shape.begin(), rows);
  if (field.kind == RandomField::Kind::normal) return at::randn(shape, generator, at::kFloat);
  if (field.kind == RandomField::Kind::binary) return at::randint(2, shape, generator, at::kFloat);
  return at::randint(field.classes, shape, generator, at::kLong);
}

}  // namespace

std::shared_ptr<Dataset> draw_random(int64_t rows, const DataSpec& spec, TargetKind kind,
                                     uint64_t seed) {
  // The last rows are as random as any, so those are held out.
  auto data = std::make_shared<RowDataset>(rows, spec, std::nullopt);
  check_size(rows, spec);
  const RandomField* target = find_target(spec, kind);
  for (const RandomField& field : spec.fields) {
    // Not `seed` itself, from which the weights are drawn.
    seed = derive_seed(seed, 0);
    const at::Tensor values = draw(field, rows, seed);
    const auto whole = values.is_floating_point() ? std::nullopt : std::optional(field.classes);
    if (&field != target) {
      data->add_input({.name = field.name, .classes = whole}, values);
      continue;
    }
    data->set_target({.name = field.name, .classes = whole}, values, [field](int64_t classes) {
      throw InputError(
          field.where,
          fmt::format("{} Draw fewer classes, or give the model {} outputs.",
                      out_of_range("label", field.classes - 1, classes), field.classes));
    });
  }
  return data;
}

}  // namespace stepgraph::sources
