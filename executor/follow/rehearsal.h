// Lets followed calls run for real and leave no trace in the tensors that were there before.
#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/record/call.h"
#include "stepgraph/graphs/record/storage_map.h"

namespace stepgraph {

class Rehearsal {
 public:
  /// Round each call of an operator, whether it runs or waits on the tape.
  void before(const Call& call);
  void after(const Call& call);

  /// Keeps a copy on the host, unless it has one or the rehearsal has made the storage.
  void back_up(const c10::Storage& storage);
  void note_made(const c10::Storage& storage) { known_.set(storage, true); }
  /// Nothing may be waiting on the tape.
  void put_back() const;

 private:
  StorageMap<bool> known_;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, at::Tensor>> copies_;
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> gradients_;
};

}  // namespace stepgraph
