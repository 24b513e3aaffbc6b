// The kinds of data, and what they share.
#pragma once

#include <functional>
#include <string_view>

#include "stepgraph/trainer/data/dataset.h"

namespace stepgraph::sources {

std::shared_ptr<Dataset> load_csv(const DataSpec& spec, TargetKind kind, uint64_t seed);
std::shared_ptr<Dataset> load_arrays(const DataSpec& spec, TargetKind kind, uint64_t seed);
std::shared_ptr<Dataset> load_text(const DataSpec& spec);
std::shared_ptr<Dataset> load_tokens(const DataSpec& spec);
std::shared_ptr<Dataset> draw_random(int64_t rows, const DataSpec& spec, TargetKind kind,
                                     uint64_t seed);

/// How many of `count` rows or bytes the held-out share leaves. Each part needs `least`.
int64_t training_count(int64_t count, int64_t least, std::string_view unit, const DataSpec& spec);

std::string out_of_range(std::string_view what, int64_t value, int64_t classes);

/// What the values of a file may be.
struct ValueRule {
  double least = 0;
  double most = 0;
  bool whole = false;
  std::string_view advice;  ///< follows the value in an error
};

/// Labels, ids and tokens.
ValueRule whole_numbers_below(int64_t classes, std::string_view advice);
inline constexpr int64_t most_classes = int64_t{1} << 31;

/// Returns the largest value. Throws InputError at the first row that breaks the rule. It takes a
/// few MiB at a time, so `values` may be larger than memory.
double scan_values(const at::Tensor& values, const ValueRule& rule, const Location& where);
/// The same for labels, of a model with that many outputs.
void check_outputs(const at::Tensor& labels, int64_t outputs, const Location& where);

/// A tensor for each field, with a row for each example. A copy shares the values.
class RowDataset : public Dataset {
 public:
  /// Throws InputError at a label of `classes` or more, of which there is one.
  using RefuseLabels = std::function<void(int64_t classes)>;

  /// `seed` draws the held-out rows. `scale` multiplies the inputs that are numbers, as they are
  /// converted.
  RowDataset(int64_t rows, const DataSpec& spec, std::optional<uint64_t> seed, double scale = 1);

  /// The field's shape is that of a row of `values`.
  void add_input(Field field, const at::Tensor& values);
  /// A field with classes needs `refuse`.
  void set_target(Field field, const at::Tensor& values, RefuseLabels refuse = {});

  const BatchLayout& layout() const override { return layout_; }
  void check_labels(int64_t classes) const override;
  std::vector<Column> columns(Split split) const override;
  RowSelection selection(Split split) const override;
  std::optional<uint64_t> split_seed() const override;
  RowStarts starts(Split split) const override;
  std::vector<at::Tensor> convert(std::vector<at::Tensor> taken) const override;

  virtual std::shared_ptr<RowDataset> copy() const { return std::make_shared<RowDataset>(*this); }
  /// Without a seed the last rows are held out.
  virtual void set_split_seed(std::optional<uint64_t> seed) { split_seed_ = seed; }
  /// Input i becomes the one that was at `order[i]`.
  void reorder_inputs(const std::vector<size_t>& order);
  /// The same for the columns of a table's input, or of its target.
  virtual void reorder_columns(bool /*of_target*/, const std::vector<size_t>& /*order*/) {}

 protected:
  void hold_out_last(int64_t rows) { training_ = rows_ - rows; }

  BatchLayout layout_;
  std::vector<at::Tensor> fields_;
  RefuseLabels refuse_labels_;

 private:
  int64_t rows_;
  int64_t training_;
  double share_;
  std::optional<uint64_t> split_seed_;
  double scale_;
};

}  // namespace stepgraph::sources
