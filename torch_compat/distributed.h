// A collective of torch.distributed as plain data. Its operators take objects, and return one, and
// their schemas do not say what they write.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/ivalue.h>

namespace c10 {
class OperatorHandle;
}

namespace c10d {
class Backend;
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

/// The NCCL back end of a process group, which this keeps alive.
class StockNccl {
 public:
  /// Nothing for another back end, or for one that checks each collective on the host.
  static std::optional<StockNccl> of(int64_t group);
  /// As a StockCollective has it.
  static int64_t number_of(c10d::ProcessGroup& group);

  const c10d::Backend* backend() const { return backend_.get(); }
  StockWork::Place place() const;
  /// The user may change it at any time.
  std::chrono::milliseconds timeout() const;
  std::shared_ptr<c10d::Store> store() const;
  /// Frees the GPU at once, and returns when no graph that captured it lives.
  void abort() const;

 private:
  std::shared_ptr<c10d::Backend> backend_;
  std::shared_ptr<c10d::Store> store_;
};

struct StockCollective {
  /// Nothing for a barrier, a message between two ranks, or a reduction with a factor.
  static std::optional<StockCollective> of(const c10::OperatorHandle& op,
                                           c10::ArrayRef<c10::IValue> arguments);
  /// Whether it is a send or a receive.
  static bool is_message(const c10::OperatorHandle& op);

  /// On a GPU it goes to the current stream.
  StockWork issue() const;
  /// It needs a tensor.
  c10::Device device() const;
  /// `allreduce`
  std::string kind() const;
  /// `allreduce of 114 Float`
  std::string str() const;
  /// Of what it writes or what it reads, whichever is more.
  int64_t bytes() const;
  /// Replaces its arguments on the stack with its results, whose Work has ended.
  void answer(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack) const;

  std::vector<at::Tensor> written;
  std::vector<at::Tensor> read;
  std::string name;
  int64_t group = 0;           ///< a number that does not keep the process group alive
  std::vector<int64_t> words;  ///< the other arguments, and the lengths of the lists
};

}  // namespace stepgraph
