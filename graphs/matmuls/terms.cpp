#include "stepgraph/graphs/matmuls/terms.h"

namespace stepgraph::matmuls {

using loops::Instruction;
using loops::Op;

std::vector<int> uses_of(const loops::Loop& loop) {
  std::vector<int> uses(loop.values.size());
  for (const auto* list : {&loop.values, &loop.effects}) {
    for (const Instruction& user : *list) {
      for (const int argument : user.arguments) ++uses[argument];
    }
  }
  return uses;
}

std::vector<int> sums_of(const loops::Loop& loop) {
  const std::vector<int> uses = uses_of(loop);
  std::vector<int> sums = index_range(0, std::ssize(uses));
  for (size_t user = sums.size(); user-- > 0;) {
    const Instruction& value = loop.values[user];
    if ((value.op != Op::add && value.op != Op::cast) || !loops::is_floating(value.type)) continue;
    for (const int argument : value.arguments) {
      if (uses[argument] == 1) sums[argument] = sums[user];
    }
  }
  return sums;
}

}  // namespace stepgraph::matmuls
