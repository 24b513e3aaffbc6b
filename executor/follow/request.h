// One call of an operator, as the follower gets it.
#pragma once

#include <span>
#include <string>

#include "stepgraph/executor/follow/follower.h"

namespace stepgraph {

struct Request {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  std::vector<c10::IValue>& stack;
  const OperatorFacts& facts;
  bool has_resolved = false;  ///< its lazily conjugated tensors

  std::span<c10::IValue> arguments() const {
    return std::span(stack).last(op.schema().arguments().size());
  }
  void run() const { op.redispatchBoxed(keys, &stack); }
};

inline constexpr std::string_view advice_on_reads =
    "Return the tensor and read it after the call, or read it last.";

/// The user's line, or else the Scope.
std::string current_line();

}  // namespace stepgraph
