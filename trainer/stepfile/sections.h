#pragma once

#include <cstdint>

#include "stepgraph/graphs/plan/topology.h"
#include "stepgraph/trainer/stepfile/data_spec.h"
#include "stepgraph/trainer/stepfile/paths.h"
#include "stepgraph/trainer/stepfile/step_file.h"
#include "stepgraph/trainer/stepfile/syntax/type.h"
#include "stepgraph/trainer/stepfile/syntax/value.h"

// The larger sections of a step file. Each has its table of keys beside the code that reads them.
namespace stepgraph {

Type data_table();
DataSpec read_data(const Value& section, const FileFinder& find);

Type optimizer_table();
OptimizerSpec read_optimizer(const Value& section, int64_t train_steps, Precision precision);

Type streams_table();
StreamOptions read_streams(const Value& section, const Value& model);

}  // namespace stepgraph
