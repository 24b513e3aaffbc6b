// The topology `measured`: times the fixed topologies on the step's own state, which it then puts
// back.
#pragma once

#include <functional>

#include "stepgraph/executor/compiler/variant.h"

namespace stepgraph {

/// What a variant is built with.
struct BuildSettings {
  StreamOptions streams;
  bool timeline = false;
  int slots = 0;
};

/// Gives the variant a plan and a runner on this arena, on all ranks together.
using Build = std::function<void(const BuildSettings&, Arena&)>;

struct Measured {
  BuildSettings settings;
  std::vector<TimedCandidate> trials;
};

/// All ranks call it, and get the same. The variant is left without a runner.
Measured measure_topology(StepContext& context, Variant& variant, const BuildSettings& given,
                          const Build& build);

}  // namespace stepgraph
