#include "stepgraph/trainer/job/predict.h"

#include <charconv>

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "stepgraph/support/text.h"
#include "stepgraph/trainer/checkpoint/follow.h"
#include "stepgraph/trainer/data/feed.h"
#include "stepgraph/trainer/formats/tensor_file.h"
#include "stepgraph/trainer/job/precision.h"
#include "stepgraph/trainer/stepfile/paths.h"

namespace stepgraph {
namespace {

namespace fs = std::filesystem;
using Format = DataSpec::Format;

Format format_of(const fs::path& data, Format trained_on) {
  if (is_csv_file(data)) return Format::csv;
  if (!is_array_file(data)) {
    if (trained_on != Format::arrays && trained_on != Format::random) return trained_on;
    throw InputError({data}, "the new rows have to be a .npy, .safetensors or .csv file.");
  }
  const std::vector<NamedTensor> arrays = formats::read_tensors(data);
  const bool is_flat = arrays.size() == 1 && arrays[0].tensor.dim() == 1;
  return trained_on == Format::tokens && is_flat ? Format::tokens : Format::arrays;
}

// The new rows are read as the training rows were, without a target.
DataSpec spec_of(const std::vector<fs::path>& data, DataSpec spec, const BatchLayout& layout) {
  spec.format = format_of(data.at(0), spec.format);
  spec.files = data;
  spec.validation = 0;
  spec.where = spec.files_where = {data[0]};
  spec.target = spec.ignore = spec.ids = spec.numbers = {};
  for (const Field& input : layout.inputs) {
    spec.inputs.push_back(input.name);
    (input.classes ? spec.ids : spec.numbers).push_back(input.name);
  }
  spec.validation_file.clear();
  spec.encoding = layout.inputs[0].encoding;
  if (spec.format == Format::csv) {
    spec.inputs = layout.inputs[0].columns;
  } else if (!spec.encoding->empty()) {
    throw InputError(
        spec.where,
        "the model was trained on a table whose columns it encodes. Give the new rows as CSV.");
  }
  return spec;
}

// Rows may come flat, or with more or fewer dimensions of size 1.
bool can_reshape(std::vector<int64_t> from, std::vector<int64_t> to) {
  std::erase(from, 1);
  std::erase(to, 1);
  return from == to || (std::min(from.size(), to.size()) == 1 &&
                        c10::multiply_integers(from) == c10::multiply_integers(to));
}

}  // namespace

Predictor::Predictor(const fs::path& file, const fs::path& weights, const JobOptions& options,
                     const checkpoint::OnDamage& on_damage)
    : file_(describe_step_file(file, options.overrides)),
      device_(usable_device(wanted_device(options))),
      compiling_{.device = device_, .passes = options.passes, .check = options.check} {
  if (!fs::exists(weights))
    throw InputError(fmt::format("There is no checkpoint {}.", weights.string()));
  const auto [tensors, found] = checkpoint::find_weights(weights, on_damage);
  if (found) {
    follow(found->manifest, options);
  } else {
    const StepFile whole = load_step_file(file, options.overrides);
    layout_ = checkpoint::start_of(whole, load_dataset(whole, 1), 1).dataset->layout();
  }
  const c10::DeviceGuard on_device(device_);
  model_.emplace(file_, layout_, ModelOptions{.device = device_});
  checkpoint::load_weights(*model_, checkpoint::read_weights(tensors, model_->summary()).tensors);
  if (found) checkpoint::require_same_layers(*found, file_, model_->summary());
}

// The run may have had another scale than the file, from `--set`.
void Predictor::follow(const checkpoint::Manifest& manifest, const JobOptions& options) {
  layout_ = manifest.layout;
  const auto scale = manifest.setting(checkpoint::scale_setting);
  const auto sets_scale = [](const std::string& change) {
    return change.starts_with("data.scale=");
  };
  if (!scale || std::ranges::any_of(options.overrides, sets_scale)) return;
  std::from_chars(scale->data(), scale->data() + scale->size(), file_.data.scale);
}

// A table may have more rows than the training data used.
bool Predictor::has_room_for(size_t input, int64_t classes) const {
  BatchLayout wider = layout_;
  wider.inputs[input].classes = classes;
  try {
    return check_model(file_, wider).parameters == model_->summary().parameters;
  } catch (const InputError&) {
    return false;
  }
}

void Predictor::check_fit(const BatchLayout& given, const Location& where) const {
  if (given.inputs.size() != layout_.inputs.size()) {
    throw InputError(
        where, fmt::format("the model has {} inputs. Give them as arrays.", layout_.inputs.size()));
  }
  for (size_t i = 0; i < given.inputs.size(); ++i) {
    const auto& [name, shape, classes, columns, encoding, labels] = layout_.inputs[i];
    const Field& field = given.inputs[i];
    if (!can_reshape(field.shape, shape) || field.classes.has_value() != classes.has_value()) {
      throw InputError(where,
                       fmt::format("a row of {:?} is {} {}, and the model takes {} {}.", name,
                                   format_shape(field.shape), field.classes ? "ids" : "numbers",
                                   format_shape(shape), classes ? "ids" : "numbers"));
    }
    if (field.classes <= classes || has_room_for(i, *field.classes)) continue;
    throw InputError(where, fmt::format("{:?} has the id {}, and the model knows 0 to {}.", name,
                                        *field.classes - 1, *classes - 1));
  }
}

int64_t Predictor::run(const std::vector<fs::path>& data,
                       const std::function<void(const at::Tensor&)>& take,
                       std::vector<std::string>* notes) const {
  const c10::DeviceGuard on_device(device_);
  const DataSpec spec = spec_of(data, file_.data, layout_);
  const std::shared_ptr<Dataset> dataset = load_dataset(spec, TargetKind::numbers, 0, 1);
  check_fit(dataset->layout(), spec.where);
  if (notes != nullptr) *notes = dataset->notes();

  const auto step = [this](const Inputs& inputs) {
    const MathModeGuard math(math_mode(file_));
    const c10::NoGradGuard no_grad;
    const Autocast autocast(device_.type(), file_.precision);
    std::vector<at::Tensor> rows;
    for (const Field& field : layout_.inputs) {
      std::vector<int64_t> shape = field.shape;
      shape.insert(shape.begin(), -1);
      rows.push_back(inputs[rows.size()].toTensor().reshape(shape));
    }
    return std::vector{model_->forward(rows, false).to(at::kFloat)};
  };
  Feed feed(dataset,
            {.batch = spec.batch, .shuffle = false, .device = device_, .keep_on = spec.keep_on});
  const std::vector<Batch> examples = feed.examples();
  Executor executor(step, examples[0].tensors, compiling_);
  for (const Batch& example : examples) executor.prepare(example.tensors);
  for (int64_t i = 0; i < feed.batches_per_pass(); ++i) {
    const at::Tensor output = executor.replay(feed.next().tensors).output().cpu();
    const at::Tensor lost =
        output.isnan().logical_or(output.isposinf()).reshape({output.size(0), -1}).any(1);
    if (lost.any().item<bool>()) {
      throw Error(fmt::format(
          "The model's output for row {} is not finite. Check that row, and the weights.",
          i * spec.batch + lost.to(at::kByte).argmax().item<int64_t>() + 1));
    }
    take(output);
  }
  const RowStarts starts = dataset->starts(Split::train);
  return starts.offsets > 0 ? (starts.offsets - 1) % starts.stride : 0;
}

}  // namespace stepgraph
