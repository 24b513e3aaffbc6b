// What the ranks of a step's communicators find out together, on the host. All of them call these
// in the same order, and get the same answer.
#pragma once

#include <memory>
#include <vector>

#include "stepgraph/executor/common/comparison.h"

namespace stepgraph {

class Communicator;
using Communicators = std::vector<std::shared_ptr<Communicator>>;

bool any_rank(bool yes, const Communicators& communicators);
double largest_of_ranks(double own, const Communicators& communicators);
/// For each kind of result, the comparison of the rank that is closest to its bound, or furthest
/// past it.
std::vector<Comparison> worst_of_ranks(const std::vector<Comparison>& own,
                                       const Communicators& communicators);

}  // namespace stepgraph
