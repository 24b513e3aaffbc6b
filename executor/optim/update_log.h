#pragma once

#include <memory>
#include <vector>

#include "stepgraph/executor/optim/adopted.h"

namespace stepgraph {

/// While it lives, `update` on this thread only makes its calls, and is noted here.
class UpdateLog {
 public:
  struct Entry {
    std::shared_ptr<AdoptedOptimizer> optimizer;
    std::vector<int> updated;
  };

  /// With `by_stock`, updates and clipping use torch's arithmetic in place of stepgraph's.
  UpdateLog(const std::vector<std::shared_ptr<AdoptedOptimizer>>& named, at::Tensor gates,
            bool by_stock);
  ~UpdateLog();
  UpdateLog(const UpdateLog&) = delete;
  UpdateLog& operator=(const UpdateLog&) = delete;

  /// Throws CompileError for an optimizer that was not named.
  void update(const std::shared_ptr<AdoptedOptimizer>& optimizer, const UpdateOptions& options);
  bool by_stock() const { return by_stock_; }
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  const std::vector<std::shared_ptr<AdoptedOptimizer>>& named_;
  at::Tensor gates_;
  bool by_stock_;
  std::vector<Entry> entries_;
  UpdateLog* outer_;
};

}  // namespace stepgraph
