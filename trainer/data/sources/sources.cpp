#include "stepgraph/trainer/data/sources/sources.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace sources {
namespace {

// The items past the order's end stay.
template <typename T>
void reorder(std::vector<T>& items, const std::vector<size_t>& order) {
  const std::vector<T> before = items;
  for (size_t i = 0; i < order.size(); ++i) items[i] = before[order[i]];
}

}  // namespace

int64_t training_count(int64_t count, int64_t least, std::string_view unit, const DataSpec& spec) {
  // 1 - 0.9 is a little under 0.1, which must not cost a row.
  const auto kept = static_cast<int64_t>(static_cast<double>(count) * (1 - spec.validation) + 1e-6);
  if (kept >= least && (spec.validation == 0 || count - kept >= least)) return kept;
  throw InputError(
      spec.where,
      fmt::format("the data has {} {}, which leaves {} for {}, and that takes at least {}. Add "
                  "data, or change data.validation{}.",
                  count, unit, kept < least ? kept : count - kept,
                  kept < least ? "training" : "validation", least,
                  least > 1 ? " or data.context" : ""));
}

std::string out_of_range(std::string_view what, int64_t value, int64_t classes) {
  return fmt::format("{} {} is out of range: the model has {} outputs, for 0 to {}.", what, value,
                     classes, classes - 1);
}

ValueRule whole_numbers_below(int64_t classes, std::string_view advice) {
  return {0, static_cast<double>(classes - 1), true, advice};
}

double scan_values(const at::Tensor& values, const ValueRule& rule, const Location& where) {
  constexpr int64_t numbers_at_a_time = 1 << 19;
  const int64_t each_row = values.numel() / std::max<int64_t>(values.size(0), 1);
  const int64_t rows = std::max<int64_t>(1, numbers_at_a_time / std::max<int64_t>(each_row, 1));
  const bool may_have_fractions = rule.whole && values.is_floating_point();
  double largest = rule.least;
  for (int64_t first = 0; first < values.size(0); first += rows) {
    at::Tensor some = values.slice(0, first, first + rows);
    if (some.scalar_type() != at::kFloat) some = some.to(at::kDouble);
    const auto [least, most] = some.aminmax();
    largest = std::max(largest, most.item<double>());
    if (least.item<double>() >= rule.least && most.item<double>() <= rule.most &&
        (!may_have_fractions || some.equal(some.floor()))) {
      continue;
    }
    some = some.to(at::kDouble).flatten();
    at::Tensor fine = some.ge(rule.least).logical_and(some.le(rule.most));
    if (may_have_fractions) fine = fine.logical_and(some.eq(some.floor()));
    const auto place = fine.to(at::kByte).argmin().item<int64_t>();
    throw InputError(where, fmt::format("{} at index {} {}", some[place].item<double>(),
                                        first + place / each_row, rule.advice));
  }
  return largest;
}

void check_outputs(const at::Tensor& labels, int64_t outputs, const Location& where) {
  const std::string advice = fmt::format("is past the model's {} outputs.", outputs);
  scan_values(labels, whole_numbers_below(outputs, advice), where);
}

RowDataset::RowDataset(int64_t rows, const DataSpec& spec, std::optional<uint64_t> seed,
                       double scale)
    : rows_(rows),
      training_(training_count(rows, 1, "rows", spec)),
      share_(spec.validation),
      split_seed_(spec.split == DataSpec::HeldOut::tail ? std::nullopt : seed),
      scale_(scale) {}

void RowDataset::check_labels(int64_t classes) const {
  if (layout_.target && layout_.target->classes > classes) refuse_labels_(classes);
}

std::vector<Column> RowDataset::columns(Split split) const {
  return mapped(fields_, [&](const at::Tensor& all) {
    if (split_seed()) return Column{all};
    return Column{split == Split::train ? all.slice(0, 0, training_) : all.slice(0, training_)};
  });
}

RowSelection RowDataset::selection(Split split) const {
  if (!split_seed()) return {};
  return {split, rows_, rows_ - training_, share_, *split_seed_};
}

std::optional<uint64_t> RowDataset::split_seed() const {
  return training_ < rows_ ? split_seed_ : std::nullopt;
}

RowStarts RowDataset::starts(Split split) const {
  return {.rows = split == Split::train ? training_ : rows_ - training_};
}

std::vector<at::Tensor> RowDataset::convert(std::vector<at::Tensor> taken) const {
  for (size_t i = 0; i < taken.size(); ++i) {
    const bool is_input = i < layout_.inputs.size();
    const bool whole = (is_input ? layout_.inputs[i] : *layout_.target).classes.has_value();
    const bool scaled = is_input && !whole && scale_ != 1;
    // A float64 may be too large for float32 until it is scaled.
    if (scaled && taken[i].scalar_type() != at::kDouble) taken[i] = taken[i].to(at::kFloat);
    if (scaled) taken[i].mul_(scale_);
    taken[i] = taken[i].to(whole ? at::kLong : at::kFloat).contiguous();
  }
  return taken;
}

void RowDataset::reorder_inputs(const std::vector<size_t>& order) {
  reorder(layout_.inputs, order);
  reorder(fields_, order);
}

void RowDataset::add_input(Field field, const at::Tensor& values) {
  field.shape = values.sizes().slice(1).vec();
  fields_.insert(fields_.begin() + std::ssize(layout_.inputs), values);
  layout_.inputs.push_back(std::move(field));
}

void RowDataset::set_target(Field field, const at::Tensor& values, RefuseLabels refuse) {
  field.shape = values.sizes().slice(1).vec();
  fields_.push_back(values);
  layout_.target = std::move(field);
  refuse_labels_ = std::move(refuse);
}

}  // namespace sources

// Reads the data in the format that a step file names.
std::shared_ptr<Dataset> load_dataset(const DataSpec& spec, TargetKind target, uint64_t seed,
                                      int ranks) {
  switch (spec.format) {
    case DataSpec::Format::csv:
      return sources::load_csv(spec, target, seed);
    case DataSpec::Format::text:
      return sources::load_text(spec);
    case DataSpec::Format::arrays:
      return sources::load_arrays(spec, target, seed);
    case DataSpec::Format::tokens:
      return sources::load_tokens(spec);
    default:
      return sources::draw_random(spec.rows.value_or(spec.batch * ranks), spec, target, seed);
  }
}

}  // namespace stepgraph
