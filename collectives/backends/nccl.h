#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include <nccl.h>

#include "stepgraph/collectives/watchdog/waiting.h"

namespace stepgraph {

inline bool is_error(ncclResult_t result) {
  return result != ncclSuccess && result != ncclInProgress;
}

/// Throws CollectiveError if `version`, in ncclGetVersion's code, is too old to be captured.
void require_capturable_nccl(int version);

/// Owns a non-blocking ncclComm_t, and puts a deadline on all that is done with it.
///
/// | State   | `comm_` | `shutdown_`   | enqueue() |
/// |---------|---------|---------------|-----------|
/// | live    | set     | none          | works     |
/// | aborted | null    | ncclCommAbort | throws    |
class Nccl {
 public:
  /// One rank makes this, and all ranks pass it to the constructor.
  static std::string make_unique_id();

  /// Joins the other ranks, with the current device. `check_peers` throws to give that up.
  Nccl(const std::string& unique_id, int rank, int size, std::chrono::milliseconds timeout,
       const std::function<void()>& check_peers);
  /// Waits a few seconds for NCCL to shut down, which it does only once its graphs are gone.
  ~Nccl();

  /// Makes `calls` one group, and returns once they are on their stream.
  void enqueue(const std::function<ncclResult_t(ncclComm_t)>& calls,
               std::chrono::milliseconds limit);

  std::optional<std::string> async_error();

  /// Frees the GPU from stuck collectives. Returns at once.
  void abort();

 private:
  ncclResult_t state();
  void settle(ncclResult_t result, const char* doing, std::chrono::milliseconds limit,
              const std::function<void()>& check_peers = nullptr);
  void start_shutdown(bool flush);

  std::mutex enqueue_mutex_;  // held until a group has settled
  std::mutex mutex_;          // held in each use of `comm_`, never while waiting
  ncclComm_t comm_ = nullptr;
  std::optional<HelperThread> shutdown_;
};

}  // namespace stepgraph
