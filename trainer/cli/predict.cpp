#include "stepgraph/trainer/job/predict.h"

#include <iomanip>
#include <sstream>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/support/files.h"
#include "stepgraph/trainer/cli/common/commands.h"
#include "stepgraph/trainer/cli/common/progress.h"

namespace stepgraph::cli {
namespace {

namespace fs = std::filesystem;

// One kind of result for some rows: int64 or float32, with a row for each.
struct Results {
  const char* key;     // in JSON
  const char* column;  // in CSV
  at::Tensor values;
  std::span<const std::string> names;  // of the classes, if the values are those and they have any
};

std::vector<Results> results_of(const at::Tensor& output, const Predictor& predictor, bool raw) {
  if (raw || !predictor.file().loss) return {{"outputs", "output", output}};
  std::span<const std::string> names;
  if (predictor.layout().target) names = predictor.layout().target->labels;
  const auto with = [&](const at::Tensor& classes, const at::Tensor& probabilities) {
    return std::vector<Results>{{"predictions", "prediction", classes, names},
                                {"probabilities", "probability", probabilities}};
  };
  switch (predictor.file().loss->kind) {
    case LossSpec::Kind::cross_entropy: {
      const at::Tensor scores = names.empty() ? output : output.slice(-1, 0, std::ssize(names));
      return with(scores.argmax(-1), scores.softmax(-1).amax(-1));
    }
    case LossSpec::Kind::binary_cross_entropy:
      return with(output.gt(0).to(at::kLong), output.sigmoid());
    default:
      return {{"predictions", "prediction", output}};
  }
}

template <typename Visit>
void with_row(const at::Tensor& values, int64_t row, const Visit& visit) {
  const int64_t width = values.numel() / values.size(0);
  if (values.is_floating_point()) {
    visit(std::span(values.const_data_ptr<float>() + row * width, width));
  } else {
    visit(std::span(values.const_data_ptr<int64_t>() + row * width, width));
  }
}

const std::string& class_of(const Results& results, int64_t row) {
  return results.names[results.values.const_data_ptr<int64_t>()[row]];
}

std::string csv_cell(const std::string& text) {
  if (text.find_first_of(",\"\n") == std::string::npos) return text;
  std::ostringstream cell;
  cell << std::quoted(text, '"', '"');
  return cell.str();
}

std::string csv_header(const std::vector<Results>& all) {
  std::vector<std::string> names;
  for (const auto& [key, column, values, classes] : all) {
    const int64_t width = values.numel() / values.size(0);
    for (int64_t i = 0; i < width; ++i)
      names.push_back(width == 1 ? column : fmt::format("{}_{}", column, i));
  }
  return fmt::format("{}\n", fmt::join(names, ","));
}

std::string csv_rows(const std::vector<Results>& all) {
  std::string text;
  for (int64_t row = 0; row < all[0].values.size(0); ++row) {
    for (const Results& results : all) {
      if (!results.names.empty()) {
        text += csv_cell(class_of(results, row)) + ",";
        continue;
      }
      with_row(results.values, row,
               [&](auto cells) { text += fmt::format("{},", fmt::join(cells, ",")); });
    }
    text.back() = '\n';
  }
  return text;
}

void add_to_object(const std::vector<Results>& all, Json& object) {
  for (const Results& results : all) {
    Json& rows = object[results.key];
    for (int64_t row = 0; row < results.values.size(0); ++row) {
      if (!results.names.empty()) {
        rows.push_back(class_of(results, row));
        continue;
      }
      with_row(results.values, row, [&](auto cells) {
        rows.push_back(cells.size() == 1 ? Json(cells[0])
                                         : Json(std::vector(cells.begin(), cells.end())));
      });
    }
  }
}

}  // namespace

int predict_command(const Context& context) {
  const Request& request = context.request;
  if (!request.out.empty() && fs::exists(request.out)) {
    throw InputError(fmt::format("{} exists. Remove it, or give --out another name.", request.out));
  }
  if (const fs::path folder = fs::path(request.out).parent_path();
      !folder.empty() && !fs::is_directory(folder)) {
    throw InputError(fmt::format("There is no folder {} for --out.", folder.string()));
  }
  const Predictor predictor(
      request.file, request.checkpoint, context.options,
      [&](const fs::path&, const checkpoint::DamageError& error) {
        context.console.note(
            fmt::format("A checkpoint is damaged, so an older one is used. {}", error.what()));
      });
  if (const std::optional<Field>& target = predictor.layout().target;
      target && target->labels.empty() && target->columns.size() > 1 &&
      target->columns != predictor.file().data.target) {
    context.console.note(fmt::format("The outputs are in the checkpoint's order: {}.",
                                     fmt::join(target->columns, ", ")));
  }
  Json object = context.place_object();
  std::optional<OutputFile> out;
  const fs::path draft = request.out + checkpoint::unfinished_suffix;
  int64_t rows = 0;
  std::vector<std::string> notes;
  const int64_t left_over = predictor.run(
      {request.data.begin(), request.data.end()},
      [&](const at::Tensor& output) {
        const std::vector<Results> results = results_of(output, predictor, request.raw);
        const bool first = std::exchange(rows, rows + output.size(0)) == 0;
        if (request.json && request.out.empty()) {
          add_to_object(results, object);
          return;
        }
        const std::string text = (first ? csv_header(results) : "") + csv_rows(results);
        if (first && !request.out.empty()) out.emplace(draft);
        out ? out->write(text) : context.console.print(text);
      },
      &notes);
  for (const std::string& note : notes) context.console.note(note);
  if (left_over > 0)
    context.console.note(
        fmt::format("A row is too long for the last {} of the data.", counted(left_over, "token")));
  if (out) {
    fs::rename(draft, request.out);
    context.console.print(fmt::format("Wrote {} to {}.\n", counted(rows, "row"), request.out));
  }
  object["rows"] = rows;
  object["notes"] = notes;
  context.console.answer(object);
  return done;
}

}  // namespace stepgraph::cli
