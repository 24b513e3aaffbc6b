// A collective of torch.distributed as plain data. Its operators take objects, and return one, and
// their schemas do not say what they write.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/ivalue.h>

namespace c10 {
class OperatorHandle;
}

namespace c10d {
class ProcessGroup;
class Store;
class Work;
}  // namespace c10d

namespace stepgraph {

/// A collective that is under way.
class StockWork {
 public:
  /// This rank's place in the group, and how far that has come.
  struct Place {
    int rank = 0;
    int size = 1;
    std::vector<int> world_ranks;  ///< empty for the group of all
    int64_t round = 0;             ///< how many collectives it has begun
  };

  /// `work` is null if the collective has ended.
  StockWork(c10::intrusive_ptr<c10d::ProcessGroup> group, c10::intrusive_ptr<c10d::Work> work);
  ~StockWork();
  StockWork(const StockWork&) = delete;
  StockWork& operator=(const StockWork&) = delete;

  /// Throws what torch does, at the group's timeout at the latest.
  void wait() const;

  /// Only Gloo has the rest.
  bool is_on_gloo() const;
  /// Whether it has ended by then, well or not.
  bool ends_within(std::chrono::milliseconds limit) const;
  Place place() const;
  c10::intrusive_ptr<c10d::Store> store() const;

 private:
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  c10::intrusive_ptr<c10d::Work> work_;
};

struct StockCollective {
  /// Nothing for a barrier, a message between two ranks, or a reduction with a factor.
  static std::optional<StockCollective> of(const c10::OperatorHandle& op,
                                           c10::ArrayRef<c10::IValue> arguments);
  /// Whether it is a send or a receive.
  static bool is_message(const c10::OperatorHandle& op);

  StockWork issue() const;
  /// `allreduce of 114 Float`
  std::string str() const;
  /// Replaces its arguments on the stack with its results, whose Work has ended.
  void answer(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack) const;

  std::vector<at::Tensor> written;
  std::vector<at::Tensor> read;
  std::string name;
  int64_t group = 0;           ///< a number that does not keep the process group alive
  std::vector<int64_t> words;  ///< the other arguments, and the lengths of the lists
};

}  // namespace stepgraph
