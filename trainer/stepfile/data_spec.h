#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "stepgraph/support/error.h"
#include "stepgraph/trainer/stepfile/column_encoding.h"

namespace stepgraph {

/// One tensor of `data.random`.
struct RandomField {
  enum class Kind : uint8_t {
    normal,    ///< float32 from N(0, 1)
    integers,  ///< int64 from 0 to `classes` - 1
    binary,    ///< float32, 0 or 1
  };

  std::string name;
  std::vector<int64_t> shape;  ///< of one row
  Kind kind = Kind::normal;
  int64_t classes = 0;
  Location where;
};

/// The `data` section of a step file.
struct DataSpec {
  enum class Format : uint8_t { csv, text, random, arrays, tokens };
  enum class Place : uint8_t { automatic, device, host };
  enum class HeldOut : uint8_t { random, tail };

  Format format = Format::csv;
  int64_t batch = 0;      ///< rows for each rank
  double validation = 0;  ///< the share that is held out
  bool shuffle = true;

  /// csv: one file. Text and tokens are joined in order. Already resolved against the step file.
  std::vector<std::filesystem::path> files;
  /// csv: the target's columns. Else the target's field. Empty where there is no target.
  std::vector<std::string> target;

  double scale = 1;                 ///< csv and arrays: multiplies the inputs that are numbers
  std::vector<std::string> ignore;  ///< columns or arrays to leave out
  std::optional<char> delimiter;    ///< csv: found from the file unless given
  std::optional<char> decimal;      ///< csv: likewise

  int64_t context = 0;  ///< bytes or tokens in a row

  std::vector<RandomField> fields;  ///< random
  std::optional<int64_t> rows;      ///< random: one batch for all ranks unless given

  Location where;  ///< of the section
  Location files_where;
  Location target_where;

  Place keep_on = Place::automatic;
  std::vector<std::string> ids;      ///< arrays: inputs that are ids, whatever their type
  std::vector<std::string> numbers;  ///< arrays: inputs that are amounts, likewise
  std::string token_type;            ///< tokens: empty if the files tell
  std::optional<int64_t> classes;    ///< tokens: one more than the largest unless given
  /// For new rows of a trained model: the columns or arrays to take, in this order, and no others.
  std::vector<std::string> inputs;
  /// csv and arrays: which rows are held out. Without it a stored run's, or else random ones.
  std::optional<HeldOut> split;

  // csv
  std::filesystem::path validation_file;  ///< empty without one
  std::vector<std::string> categories;    ///< columns that are categories, whatever they hold
  bool standardize = false;
  std::optional<Encoding> encoding;  ///< for new rows of a trained model: that of `inputs`
};

}  // namespace stepgraph
