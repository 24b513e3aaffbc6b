#pragma once

#include <optional>
#include <string>

#include <c10/core/Device.h>
#include <nlohmann/json.hpp>

#include "stepgraph/trainer/cli/common/console.h"
#include "stepgraph/trainer/cli/common/request.h"
#include "stepgraph/trainer/job/job.h"

namespace stepgraph::cli {

/// What every command starts from.
struct Context {
  const Request& request;
  const Console& console;
  const StepFile& file;  ///< empty for `collectives`
  JobOptions options;    ///< with the device chosen
  int ranks = 1;

  /// `NVIDIA H200`, or `cpu`.
  std::string device_name() const;
  /// `the CPU`, `NVIDIA H200, 2 ranks`
  std::string place() const;
  /// `device`, `device_name` and `ranks`, with which most answers start.
  Json place_object() const;
};

// Each prints, answers, and returns the exit code.
int train_command(const Context& context);
int validate_command(const Context& context);
int verify_command(const Context& context);
int plan_command(const Context& context);
int bench_command(const Context& context);
int profile_command(const Context& context);
int predict_command(const Context& context);
int collectives_command(const Context& context);

/// The topologies that make sense for this file.
std::vector<std::string> topologies_of(const StepFile& file);
JobOptions with_topology(JobOptions options, const std::string& name);

struct CheckedInput {
  std::shared_ptr<Dataset> dataset;
  ModelSummary model;
  std::vector<std::string> notes;
};

/// Throws InputError for all that can be found without compiling.
CheckedInput check_input(const StepFile& file, int ranks);

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace stepgraph::cli
