// Text and tokens. A row is a window of them, and its target the same window one place on.
#include <algorithm>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stepgraph/support/text.h"
#include "stepgraph/trainer/data/sources/sources.h"
#include "stepgraph/trainer/data/text_file.h"
#include "stepgraph/trainer/formats/tensor_file.h"

namespace stepgraph::sources {
namespace {

class WindowDataset : public Dataset {
 public:
  /// `parts` has a tensor for each of the spec's files.
  WindowDataset(Column parts, int64_t classes, std::string_view unit, const DataSpec& spec)
      : parts_(std::move(parts)),
        files_(spec.files),
        is_text_(spec.format == DataSpec::Format::text),
        context_(spec.context),
        layout_{{{"input", {context_}, classes}}, Field{"target", {context_}, classes}} {
    for (const at::Tensor& part : parts_) count_ += part.size(0);
    if (!spec.inputs.empty()) {
      if (count_ < context_) {
        throw InputError(spec.where, fmt::format("a row takes {} {}, and there are {}.", context_,
                                                 unit, count_));
      }
      parts_.push_back(at::zeros({1}, parts_[0].options()));  // new rows need no real last target
      ++count_;
    }
    training_ = training_count(count_, context_ + 1, unit, spec);
  }

  const BatchLayout& layout() const override { return layout_; }
  int64_t span() const override { return context_ + 1; }

  RowStarts starts(Split split) const override {
    const int64_t count = split == Split::train ? training_ : count_ - training_;
    return {std::max<int64_t>(count - 1, 0) / context_, context_, count - context_};
  }

  std::vector<Column> columns(Split split) const override {
    Column column;
    int64_t left = training_;
    for (const at::Tensor& part : parts_) {
      column.push_back(split == Split::train ? part.slice(0, 0, left) : part.slice(0, left));
      left = std::max<int64_t>(left - part.size(0), 0);
    }
    return {column};
  }

  std::vector<at::Tensor> convert(std::vector<at::Tensor> taken) const override {
    return {taken[0].narrow(1, 0, context_).to(at::kLong).contiguous(),
            taken[0].narrow(1, 1, context_).to(at::kLong).contiguous()};
  }

  void check_labels(int64_t classes) const override {
    for (size_t i = 0; classes < *layout_.target->classes && i < parts_.size(); ++i) {
      if (is_text_) {
        check_bytes(parts_[i], files_[i], classes);
      } else {
        check_outputs(parts_[i], classes, {files_[i]});
      }
    }
  }

 private:
  static void check_bytes(const at::Tensor& part, const std::string& file, int64_t classes) {
    const std::span text(part.const_data_ptr<uint8_t>(), part.numel());
    const auto bad = std::ranges::find_if(text, [&](uint8_t byte) { return byte >= classes; });
    if (bad == text.end()) return;
    throw InputError({file, static_cast<int>(std::count(text.begin(), bad, '\n')) + 1},
                     out_of_range("byte", *bad, classes) + " Give the model 256 outputs.");
  }

  Column parts_;
  std::vector<std::filesystem::path> files_;
  bool is_text_;
  int64_t context_;
  BatchLayout layout_;
  int64_t count_ = 0;
  int64_t training_ = 0;
};

}  // namespace

std::shared_ptr<Dataset> load_text(const DataSpec& spec) {
  Column parts;
  int64_t bytes = 0;
  for (const auto& path : spec.files) {
    const auto text = std::make_shared<std::string>(read_text_file(path, spec.files_where));
    bytes += std::ssize(*text);
    if (bytes > max_data_bytes) {
      throw InputError(spec.files_where,
                       fmt::format("the files together pass the limit of {}. Name fewer, or add "
                                   "`tokens: uint8` to read their bytes as they are.",
                                   format_bytes(max_data_bytes)));
    }
    parts.push_back(
        at::from_blob(text->data(), {std::ssize(*text)}, [text](void*) {}, at::dtype(at::kByte)));
  }
  return std::make_shared<WindowDataset>(std::move(parts), 256, "bytes", spec);
}

std::shared_ptr<Dataset> load_tokens(const DataSpec& spec) {
  const ValueRule rule = whole_numbers_below(
      spec.classes.value_or(most_classes),
      "is out of range for a token. Check the type in data.tokens, and data.classes.");
  const formats::ArrayType* type = formats::find_type(&formats::ArrayType::name, spec.token_type);
  Column parts;
  double largest = 0;
  for (const auto& path : spec.files) {
    const auto file = std::make_shared<const MappedFile>(path, spec.files_where);
    parts.push_back(formats::tensor_of(formats::parse_tokens(file->bytes(), type, path), file));
    if (parts.back().dtype() != parts[0].dtype()) {
      throw InputError({path}, fmt::format("its tokens have another type than those of {}. Save "
                                           "all in one type.",
                                           spec.files[0].string()));
    }
    largest = std::max(largest, scan_values(parts.back(), rule, {path}));
  }
  const int64_t classes = spec.classes.value_or(static_cast<int64_t>(largest) + 1);
  return std::make_shared<WindowDataset>(std::move(parts), classes, "tokens", spec);
}

}  // namespace stepgraph::sources
