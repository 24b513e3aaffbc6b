// What the passes that take an update apart share.
#pragma once

#include <map>

#include "stepgraph/graphs/fusion/rewriter.h"

namespace stepgraph::fusion {

/// Whether it is an update that no clipping scales and no gate calls off.
bool is_unconditional_update(const Node& node);

/// Which row of its coefficients an update's parameter takes.
int64_t row_of(const Node& update, size_t parameter);

/// The update of some of the parameters.
Node part_of(const Node& update, const std::vector<size_t>& chosen);

/// The last entry that has to come before `node`, which stands at `entry`, leaving one buffer
/// aside.
int ready_after(const Rewriter& rewriter, const Node& node, int entry, int but);

/// The entry that works out an update's coefficients.
int advance_of(const Rewriter& rewriter, const Node& update);

/// Whether a loss scaler may turn an advance, and so its update, off.
bool may_skip(const Node& advance);

bool has_collectives(const Program& program);

/// The calls that leave a program, and those that come in their place.
struct Splice {
  std::set<int> replaced;
  std::map<int, std::vector<Node>> insertions;  ///< by the entry that they follow
};

Program spliced(Program program, Splice splice);

}  // namespace stepgraph::fusion
