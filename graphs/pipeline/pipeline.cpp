#include "stepgraph/graphs/pipeline/pipeline.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <fstream>

#include <fmt/format.h>

#include "stepgraph/graphs/plan/plan.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/graphs/program/verifier.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/text.h"

namespace stepgraph {
namespace {

// clang-format off
constexpr std::array first_passes{
    "common-calls",
    "dead-code",
    "shard-reductions",
    "fold-clipping",
    "cover-reductions",
    "buckets",
    "defer-updates",
};
// These come last, so that all ranks order their collectives alike, whatever their shapes.
constexpr std::array fusing_passes{
    "attention-masks",
    "attention",
    "foreach",
    "draws",
    "patches",
    "recurrent",
    "split-convolutions",
    "channels-last",
    "depthwise",
    "few-channels",
    "max-pools",
    "sorts",
    "matmuls",
    "loops",
    "unroll",
    "move-scales",
    "pad-matmuls",
    "elide-copies",
    "recompute",
    "gradient-casts",
    "weight-casts",
    "fuse",
    "join-matmuls",
    "chunk-rows",
    "rematerialize",
    "stack-matmuls",
    "fp8",
    "early-counts",
    "table-updates",
    "low-rank",
    "products",
    "chains",
    "in-place",
    "batch",
    "early-updates",
    "fold-updates",
    "group-products",
    "convolution-plans",
    "transposes",
    "large-products",
    "fold-large-updates",
    "follow-buckets",
    "prefetch",
};
// clang-format on

std::vector<Pass> chosen_passes(const PassOptions& options) {
  std::vector<Pass> passes;
  const auto add = [&](const char* name) {
    passes.push_back({name, [&options, run = registered_passes().at(name)](Program program) {
                        return run(std::move(program), options);
                      }});
  };
  std::ranges::for_each(first_passes, add);
  passes.insert(passes.end(), options.extra.begin(), options.extra.end());
  std::ranges::for_each(fusing_passes, add);
  const std::vector<std::string> names = mapped(passes, &Pass::name);
  for (const std::string& name : options.disabled) {
    if (std::ranges::find(names, name) == names.end()) {
      throw InputError(fmt::format("There is no pass \"{}\". {}", name, suggest(name, names)));
    }
    std::erase_if(passes, [&](const Pass& pass) { return pass.name == name; });
  }
  return passes;
}

// A pass that launches calls together keeps their results alive together.
Program run_within(int64_t room, const Pass& pass, Program program) {
  if (bytes_of(program, Buffer::Role::temporary) <= room) return pass.run(std::move(program));
  Program changed = pass.run(program);
  const bool fits = bytes_on_one_stream(changed) <= std::max(room, bytes_on_one_stream(program));
  return fits ? std::move(changed) : std::move(program);
}

// Files are numbered through the process, since it may compile several programs.
void dump(const Program& program, const std::string& stage, const Environment& environment) {
  if (!environment.dump_folder) return;
  static std::atomic<int> count = 0;
  std::error_code ignored;  // writing fails then, and says so
  std::filesystem::create_directories(*environment.dump_folder, ignored);
  const auto path =
      *environment.dump_folder /
      fmt::format("rank{}-{:03}-{}.txt", environment.rank.value_or(0), count++, stage);
  if (!(std::ofstream(path) << to_text(program) << std::flush)) {
    throw InputError("Cannot write " + path.string() +
                     ". Point STEPGRAPH_DUMP at a writable folder.");
  }
}

}  // namespace

std::vector<std::string> pass_names(const PassOptions& options) {
  return mapped(chosen_passes(options), &Pass::name);
}

Program run_passes(Program program, const PassOptions& options) {
  const Environment environment = Environment::read();
  dump(program, "recorded", environment);
  verify_program(program, "The recorder");
  int64_t room = INT64_MAX;  // until the program has been fitted to it
  for (const Pass& pass : chosen_passes(options)) {
    program = run_within(room, pass, std::move(program));
    if (pass.name == "rematerialize") room = options.room.value_or(room);
    dump(program, pass.name, environment);
    verify_program(program, fmt::format("The pass \"{}\"", pass.name));
  }
  return program;
}

}  // namespace stepgraph
