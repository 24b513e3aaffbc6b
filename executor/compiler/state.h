// What a replay changes, for those that run one and then put everything back.
#pragma once

#include <string>
#include <vector>

#include "stepgraph/executor/compiler/variant.h"

namespace stepgraph::state {

enum class Kind : uint8_t { outputs, state, gradients, moments, updates };

struct Item {
  Kind kind = Kind::state;
  std::string name;
  at::Tensor tensor;
};

/// Each outside buffer that the step writes, as a vector. The gates are left out.
std::vector<Item> state_of(const StepContext& context, const Variant& variant);

std::vector<at::Tensor> states_of(const std::vector<at::Generator>& generators);
void set_states(const std::vector<at::Generator>& generators,
                const std::vector<at::Tensor>& states);

}  // namespace stepgraph::state
