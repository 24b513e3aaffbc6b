#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "stepgraph/support/text.h"
#include "stepgraph/trainer/stepfile/sections.h"
#include "stepgraph/trainer/stepfile/syntax/limits.h"

namespace stepgraph {
namespace {

using namespace types;
using Format = DataSpec::Format;

constexpr int64_t most_names = 10'000;
const std::map<std::string, Format> data_formats{{"csv", Format::csv},
                                                 {"text", Format::text},
                                                 {"arrays", Format::arrays},
                                                 {"tokens", Format::tokens},
                                                 {"random", Format::random}};

Type field_table() {
  return table(
      {key("shape", list(size(), 0, limits::dimensions), "The shape of one row.", "[]"),
       key("type", choice({"normal", "integers", "binary"}),
           "N(0, 1), whole numbers under `classes`, or 0.0 and 1.0. With `classes` the default is "
           "integers, else normal."),
       key("classes", size(), "How many different whole numbers there are.")
           .only_for({"integers"})},
      "shape");
}

std::string format_of(const Value& section) {
  const Value* file = section.find("file");
  if (const Value* format = section.find("format")) return format->text;
  if (file == nullptr) return "random";
  if (section.find("tokens") != nullptr) return "tokens";
  if (!is_array_file(file->items[0].text)) return is_csv_file(file->items[0].text) ? "csv" : "text";
  return section.find("context") != nullptr ? "tokens" : "arrays";
}

std::optional<char> read_character(const Value* value) {
  if (value == nullptr) return std::nullopt;
  if (value->text == "tab" || value->text == "\\t") return '\t';
  if (value->text.size() != 1) throw InputError(value->where, "write one character, or `tab`.");
  return value->text[0];
}

void check_format(const Value& section, const DataSpec& data) {
  if (data.format == Format::csv && data.files.size() > 1) {
    throw InputError(data.files_where, fmt::format("CSV data is one file, but this names {}. Join "
                                                   "them, or name one.",
                                                   data.files.size()));
  }
  if (data.format == Format::text && data.context == 0) {
    throw InputError(section.where,
                     "text needs `context`, the bytes in a row. Add it, or add "
                     "`format: csv` if the file is a table.");
  }
  if (data.format == Format::tokens && data.context == 0) {
    throw InputError(section.where, "add `context`, the tokens in a row.");
  }
  if (data.format == Format::arrays && data.target.size() > 1) {
    throw InputError(data.target_where, "the target is one array. Name one.");
  }
  if (std::ranges::find_first_of(data.ids, data.numbers) != data.ids.end()) {
    throw InputError(section.where_of("ids"), "an array is in `numbers` too. List it once.");
  }
}

RandomField read_field(const Value& field, int64_t rows) {
  RandomField result{field.key, field["shape"].integers(), RandomField::Kind::normal,
                     field["classes"].integer, field.where};
  if (result.classes > 0) {
    result.kind = RandomField::Kind::integers;
  } else if (field["type"].text == "integers") {
    throw InputError(field.where, "integers need `classes`: how many different values there are.");
  } else if (field["type"].text == "binary") {
    result.kind = RandomField::Kind::binary;
  }
  if (count_elements(result.shape, rows) > limits::tensor_elements) {
    throw InputError(field.where,
                     fmt::format("{} rows of {} pass the limit of {} numbers. Use "
                                 "fewer rows or a smaller shape.",
                                 rows, format_shape(result.shape), limits::tensor_elements));
  }
  return result;
}

void read_random(const Value& section, DataSpec& data) {
  if (const Value* rows = section.find("rows")) data.rows = rows->integer;
  if (std::ssize(section["random"].items) > limits::fields) {
    throw InputError(
        section.where_of("random"),
        fmt::format("there may be at most {} fields. Join those of one type.", limits::fields));
  }
  std::vector<std::string> names;
  for (const Value& field : section["random"].items) {
    data.fields.push_back(read_field(field, std::max(data.batch, data.rows.value_or(0))));
    names.push_back(field.key);
  }
  if (data.target.size() > 1) {
    throw InputError(data.target_where, "random data has one field as its target. Name one.");
  }
  if (!data.target.empty() && std::ranges::find(names, data.target[0]) == names.end()) {
    throw InputError(data.target_where,
                     fmt::format("`random` has no field \"{}\". {}", data.target[0],
                                 suggest(data.target[0], names)));
  }
  if (names.size() <= data.target.size()) {
    throw InputError(section.where_of("random"),
                     "there is no input. Add a field that is not the "
                     "target, as in `random: {x: [16]}`.");
  }
}

}  // namespace

Type data_table() {
  return table({
      key("file", one_or_list(text(), most_names),
          "The data, relative to the step file. All but CSV may be several files or globs.")
          .only_for({"csv", "text", "arrays", "tokens"}),
      key("format", choice({"csv", "text", "arrays", "tokens"}),
          "By default .csv and .tsv are csv, .npy and .safetensors arrays, and all else text."),
      key("keep_on", choice({"auto", "device", "host"}),
          "Where the rows stay. From the host they stream. auto: on the device if they fit.",
          "auto"),
      key("random", map(field_table()), "Random fields by name, in place of a file.")
          .only_for({"random"}),
      required("batch", size(), "Rows in a batch, for each rank."),
      key("validation", proper_fraction(), "The share of the data to hold out.", "0"),
      key("validation_file", text(), "CSV: a file of held-out rows, in place of a share.")
          .only_for({"csv"}),
      key("split", choice({"random", "tail"}),
          "Which rows are held out: random ones by default, or for a time series the last.")
          .only_for({"csv", "arrays"}),
      key("shuffle", boolean(), "Whether each pass takes the rows in a new order.", "true"),
      key("target", one_or_list(text(), most_names),
          "The CSV columns, the array or the random field that the loss compares with.")
          .only_for({"csv", "random", "arrays"}),
      key("scale", number(), "Multiplies the inputs that are numbers.", "1")
          .only_for({"csv", "arrays"}),
      key("ignore", one_or_list(text(), most_names), "Columns or arrays to leave out.")
          .only_for({"csv", "arrays"}),
      key("standardize", boolean(),
          "CSV: gives each column of numbers a mean of 0 and a deviation of 1.", "false")
          .only_for({"csv"}),
      key("categories", one_or_list(text(), most_names),
          "CSV: columns to take as categories, even if they hold numbers.")
          .only_for({"csv"}),
      key("ids", one_or_list(text(), most_names), "Arrays that hold ids, whatever their type.")
          .only_for({"arrays"}),
      key("numbers", one_or_list(text(), most_names),
          "Arrays that hold amounts, whatever their type.")
          .only_for({"arrays"}),
      key("tokens", choice({"uint8", "uint16", "uint32", "int16", "int32", "int64"}),
          "The type of the tokens in a file that holds nothing else.")
          .only_for({"tokens"}),
      key("classes", size(), "The size of the vocabulary. By default the largest token plus one.")
          .only_for({"tokens"}),
      key("delimiter", text(), "CSV: one character, or `tab`. Found from the file by default.")
          .only_for({"csv"}),
      key("decimal", choice({".", ","}), "CSV: the decimal mark. Found from the file by default.")
          .only_for({"csv"}),
      key("context", size(), "Bytes or tokens in a row.").only_for({"text", "tokens"}),
      key("rows", size(), "Random data: how many rows. By default one batch for all ranks.")
          .only_for({"random"}),
  });
}

DataSpec read_data(const Value& section, const FileFinder& find) {
  if (section.find("file") == nullptr && section.find("random") == nullptr) {
    throw InputError(section.where, "there is no data. Add `file`, or `random`.");
  }
  const std::string format = format_of(section);
  try {
    check_variant(section, format);
  } catch (const InputError& error) {
    if (format != "text" || section.find("format") != nullptr) throw;
    throw InputError(
        fmt::format("{} Or, if the file is a table, add `format: csv`.", error.what()));
  }

  // The keys of the other formats are now known to be at their defaults.
  DataSpec data{.format = data_formats.at(format),
                .batch = section["batch"].integer,
                .validation = section["validation"].number,
                .shuffle = section["shuffle"].flag,
                .target = section["target"].texts(),
                .scale = section["scale"].number,
                .ignore = section["ignore"].texts(),
                .context = section["context"].integer,
                .where = section.where,
                .files_where = section.where_of("file"),
                .target_where = section.where_of("target"),
                .ids = section["ids"].texts(),
                .numbers = section["numbers"].texts(),
                .token_type = section["tokens"].text};
  if (const Value* classes = section.find("classes")) data.classes = classes->integer;
  if (const Value* split = section.find("split"))
    data.split = split->text == "tail" ? DataSpec::HeldOut::tail : DataSpec::HeldOut::random;
  if (section["keep_on"].text == "device") data.keep_on = DataSpec::Place::device;
  if (section["keep_on"].text == "host") data.keep_on = DataSpec::Place::host;
  for (const Value& name : section["file"].items) {
    std::ranges::move(find(name), std::back_inserter(data.files));
  }
  data.categories = section["categories"].texts();
  data.standardize = section["standardize"].flag;
  if (const Value* file = section.find("validation_file")) {
    const std::vector<std::filesystem::path> files = find(*file);
    if (data.validation > 0 || data.split || files.size() > 1) {
      throw InputError(file->where,
                       "name one file here, and remove `validation` and `split`, which hold out a "
                       "share instead.");
    }
    data.validation_file = files[0];
    data.split = DataSpec::HeldOut::tail;
  }
  data.delimiter = read_character(section.find("delimiter"));
  data.decimal = read_character(section.find("decimal"));
  check_format(section, data);
  if (data.format == Format::random) read_random(section, data);
  return data;
}

}  // namespace stepgraph
