#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stepgraph/trainer/data/csv/table.h"
#include "stepgraph/trainer/data/sources/encoding.h"
#include "stepgraph/trainer/data/sources/sources.h"

namespace stepgraph::sources {

/// A CSV file's rows. It keeps the cells as they were read, so that it can encode them again as a
/// trained model needs them.
class TableDataset final : public RowDataset {
 public:
  TableDataset(csv::Table table, const DataSpec& spec, uint64_t seed);

  std::vector<std::string> notes() const override;
  std::shared_ptr<RowDataset> copy() const override {
    return std::make_shared<TableDataset>(*this);
  }
  void set_split_seed(std::optional<uint64_t> seed) override;
  void reorder_columns(bool of_target, const std::vector<size_t>& order) override;

  /// Each throws InputError at the first cell that does not fit, and then changes nothing.
  void encode_as(const Encoding& trained);
  /// Without names, the labels have to be numbers from 0, and stand for themselves.
  void label_as(const std::vector<std::string>& classes);

  /// The different labels in order, where they are numbers that stand for themselves and leave
  /// gaps.
  std::vector<std::string> labels_with_gaps() const;

 private:
  void learn();
  void set_inputs(const Encoding& encoding);
  void set_labels(const at::Tensor& labels, const std::vector<std::string>& classes);

  Cells cells_;
  bool standardize_;
  bool is_learned_ = true;  // or the encoding is a trained model's
  at::Tensor labels_;       // as they were read
  std::vector<std::string> classes_;
  std::string label_column_;
  int64_t unlabelled_rows_;
  int64_t empty_rows_;
  std::vector<std::string> input_notes_;
};

}  // namespace stepgraph::sources
