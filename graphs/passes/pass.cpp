#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph {

std::map<std::string, PassFunction, std::less<>>& registered_passes() {
  static std::map<std::string, PassFunction, std::less<>> passes;
  return passes;
}

RegisterPass::RegisterPass(std::string name, PassFunction run) {
  registered_passes().emplace(std::move(name), std::move(run));
}

RegisterPass::RegisterPass(std::string name, Program (*run)(Program))
    : RegisterPass(std::move(name),
                   [run](Program program, const PassOptions&) { return run(std::move(program)); }) {
}

}  // namespace stepgraph
