#pragma once

#include <string>

#include "stepgraph/graphs/record/call.h"
#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph {

/// Follows one real run of a step, and throws CompileError for what its host code does that two
/// recordings would agree on and a graph would still get wrong.
class HostWatch {
 public:
  explicit HostWatch(c10::Device device);

  void before(const Call& call, const std::string& label) const;
  void after(const Call& call, const std::string& label);
  void finish() const { refuse_seeding("its end"); }

 private:
  void refuse_seeding(const std::string& before) const;

  c10::Device device_;
  GeneratorState state_;       // the device's generator, after the last draw
  GeneratorState host_state_;  // the CPU's, in a step on a GPU
};

}  // namespace stepgraph
