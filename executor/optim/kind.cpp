#include "stepgraph/executor/optim/kind.h"

#include <c10/util/Type.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/optim/optimizer.h>

#include "stepgraph/executor/optim/stock.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"

namespace stepgraph {

unsigned OptimizerKind::kept(const device::Settings& given) const {
  unsigned bits = 0;
  for (size_t m = 0; m < moments.size(); ++m) {
    const std::optional<int> place = moments[m].if_set;
    if (!place || given.at[device::Settings::own + *place] != 0) bits |= 1U << m;
  }
  return bits;
}

std::string OptimizerKind::rule_name(unsigned kept) const {
  std::vector<std::string> names;
  for (size_t m = 0; m < moments.size(); ++m) {
    if ((kept >> m) % 2 != 0) names.push_back(moments[m].name);
  }
  return lower_case(name) + (names.empty() ? "" : fmt::format("({})", fmt::join(names, ",")));
}

std::map<std::string, OptimizerKind, std::less<>>& optimizer_kinds() {
  static std::map<std::string, OptimizerKind, std::less<>> kinds;
  return kinds;
}

std::unique_ptr<StockOptimizer> wrap_optimizer(torch::optim::Optimizer& optimizer) {
  std::vector<std::string> names;
  for (const auto& [key, kind] : optimizer_kinds()) {
    if (std::unique_ptr<StockOptimizer> wrapped = kind.wrap(optimizer)) return wrapped;
    names.push_back(kind.name);
  }
  throw InputError(fmt::format("stepgraph has no update for {}. Use one of {}.",
                               c10::demangle(typeid(optimizer).name()), fmt::join(names, ", ")));
}

}  // namespace stepgraph
