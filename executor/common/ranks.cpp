#include "stepgraph/executor/common/ranks.h"

#include <algorithm>
#include <limits>
#include <map>

#include <nlohmann/json.hpp>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/collectives/engine/engine.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Comparison, what, error, bound, tensor, tensor_error, step, rank)

namespace {

using Entries = std::map<std::string, nlohmann::json>;

// The greatest of each entry that any rank has. Without a group of all ranks, a value may have to
// pass through each of the others.
Entries greatest(Entries own, const Communicators& communicators) {
  int rounds = std::numeric_limits<int>::max();
  for (const auto& communicator : communicators) {
    const Membership& group = communicator->engine().membership();
    rounds = std::min(rounds, group.world_size > group.size ? group.world_size - 1 : 1);
  }
  for (int round = 0; round < rounds && !communicators.empty(); ++round) {
    for (const auto& communicator : communicators) {
      std::string encoded;
      nlohmann::json::to_cbor(own, encoded);  // text has no infinity
      for (const std::string& bytes : communicator->engine().exchange(agreement_purpose, encoded)) {
        for (const auto& [key, theirs] : nlohmann::json::from_cbor(bytes).get<Entries>())
          own[key] = std::max(own[key], theirs);
      }
    }
  }
  return own;
}

}  // namespace

bool any_rank(bool yes, const Communicators& communicators) {
  for (const auto& communicator : communicators) {
    yes =
        std::ranges::count(communicator->engine().exchange("prepare", yes ? "yes" : ""), "yes") > 0;
  }
  return yes;
}

double largest_of_ranks(double own, const Communicators& communicators) {
  return greatest({{"", own}}, communicators)[""].get<double>();
}

std::vector<Comparison> worst_of_ranks(const std::vector<Comparison>& own,
                                       const Communicators& communicators) {
  if (communicators.empty()) return own;
  const Membership& group = communicators[0]->engine().membership();
  Entries entries;
  for (size_t place = 0; Comparison one : own) {
    one.rank = group.world_rank(group.rank);
    const double badness = std::isnan(one.share_of_bound()) ? HUGE_VAL : one.share_of_bound();
    const nlohmann::json entry{!one.passed(), badness, -one.rank, place++, one};
    entries[one.what] = std::max(entries[one.what], entry);
  }
  std::multimap<size_t, Comparison> in_order;
  for (const auto& [what, entry] : greatest(entries, communicators))
    in_order.emplace(entry[3].get<size_t>(), entry[4].get<Comparison>());
  return mapped(in_order, [](const auto& entry) { return entry.second; });
}

}  // namespace stepgraph
