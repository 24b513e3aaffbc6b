#include "stepgraph/torch_compat/reducer.h"

#include <torch/csrc/distributed/c10d/reducer.hpp>

namespace stepgraph {
namespace {

struct ReducerFields : c10d::Reducer {
  using Reducer::buckets_;
  using Reducer::expect_autograd_hooks_;
  using Reducer::find_unused_parameters_;
  using Reducer::forwardPassWorkHandle_;
  using Reducer::hooks_;
  using Reducer::installed_futures_;
  using Reducer::mixed_precision_param_dtype_;
  using Reducer::params_;
  using Reducer::process_group_;
  using Reducer::require_finalize_;
  using Reducer::static_graph_;
};

// Newer torch can leave the end of backward to the user.
template <typename Fields>
struct NewerFields : Fields {
  static bool is_finalized_by_hand(const c10d::Reducer& reducer) {
    if constexpr (requires { &NewerFields::is_manual_finalization_required_; }) {
      return reducer.*&NewerFields::is_manual_finalization_required_;
    }
    return false;
  }
};

}  // namespace

// An explicit instantiation may name a private member.
bool has_comm_hook(const c10d::Reducer& reducer);
template <auto member>
struct CommHookField {
  friend bool has_comm_hook(const c10d::Reducer& reducer) { return reducer.*member != nullptr; }
};
template struct CommHookField<&c10d::Reducer::comm_hook_>;

std::string resting_state_of(const c10d::Reducer& reducer) {
  using Fields = ReducerFields;
  if (reducer.should_rebuild_buckets() || reducer.*&Fields::expect_autograd_hooks_ ||
      reducer.*&Fields::require_finalize_ || reducer.*&Fields::find_unused_parameters_ ||
      reducer.*&Fields::static_graph_ || reducer.*&Fields::installed_futures_ ||
      reducer.*&Fields::mixed_precision_param_dtype_ ||
      (reducer.*&Fields::forwardPassWorkHandle_).workHandle || (reducer.*&Fields::hooks_).empty() ||
      has_comm_hook(reducer) || NewerFields<Fields>::is_finalized_by_hand(reducer) ||
      c10d::debug_level() != c10d::DebugLevel::Off) {
    return {};
  }
  std::vector<const void*> addresses{(reducer.*&Fields::process_group_).get()};
  for (const auto& bucket : reducer.*&Fields::buckets_) {
    if (bucket.expect_sparse_gradient || !bucket.gradients.defined()) return {};
    addresses.push_back(bucket.gradients.unsafeGetTensorImpl());
  }
  return {reinterpret_cast<const char*>(addresses.data()), addresses.size() * sizeof(void*)};
}

std::vector<at::Tensor> tensors_of(const c10d::Reducer& reducer) {
  std::vector<at::Tensor> all = reducer.*&ReducerFields::params_;
  for (const auto& bucket : reducer.*&ReducerFields::buckets_) all.push_back(bucket.gradients);
  return all;
}

std::vector<uintptr_t> hooks_of(const c10d::Reducer& reducer) {
  std::vector<uintptr_t> keys;
  for (const auto& [key, node] : reducer.*&ReducerFields::hooks_) keys.push_back(key);
  return keys;
}

}  // namespace stepgraph
