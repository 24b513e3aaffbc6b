#pragma once

#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/executor/outside/anchor.h"
#include "stepgraph/graphs/record/recorder.h"

namespace stepgraph {

/// Notices, before each replay, that the tensors outside a step are no longer what it was compiled
/// with.
class OutsideWatch {
 public:
  OutsideWatch() = default;
  /// Watches the tensors that both recordings reached. Throws CompileError where separate storages
  /// overlap and one is written, since the plan would take them for independent.
  OutsideWatch(const Recording& first, const Recording& second);

  /// Returns whether a tensor has other memory now, to which the graph has to `follow` it. One
  /// whose old memory the caller no longer holds, as after torch::load, is copied back there
  /// instead. Any other change is an Error, and so is a tensor that only executors still hold.
  bool check() const;
  /// Watches the tensors where they are now, and puts those storages in `storages`, by buffer and
  /// without owning them. No replay may be under way.
  void follow(std::vector<c10::Storage>& storages);
  /// Moves the version counters of the weights that the step writes, as eager does.
  void note_writes() const;

  /// Whether the step writes, or touches at all, the storage of this tensor.
  bool writes(const at::Tensor& tensor) const { return written_.contains(storage_of(tensor)); }
  bool touches(const at::Tensor& tensor) const { return touched_.contains(storage_of(tensor)); }

 private:
  struct Held {
    const at::Tensor* tensor = nullptr;  // the anchor's
    Layout layout;
    bool required_grad = false;
  };
  struct Watched {
    std::shared_ptr<Anchor> anchor;
    std::vector<Held> tensors;
    std::string user;  // the first call that takes it
    int buffer = 0;
    c10::Storage memory;  // which it does not own
    bool touched = false;
    bool written = false;
  };
  struct FrozenScalar {
    at::Tensor tensor;
    std::string bytes;
    std::string user;
  };

  static bool check(const Watched& watched);
  static bool can_follow(const Watched& watched);
  void watch(std::vector<Watched> all);

  std::vector<Watched> watched_;
  std::vector<c10::TensorImpl*> written_weights_;  // the anchors hold them
  std::vector<FrozenScalar> scalars_;
  std::unordered_set<const c10::StorageImpl*> touched_;
  std::unordered_set<const c10::StorageImpl*> written_;
};

}  // namespace stepgraph
