#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <fmt/format.h>
#include <nccl.h>

#include "stepgraph/collectives/backends/backend.h"
#include "stepgraph/collectives/backends/nccl_setup.h"
#include "stepgraph/collectives/rendezvous/sockets.h"
#include "stepgraph/collectives/watchdog/waiting.h"
#include "stepgraph/support/cuda.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

constexpr std::chrono::seconds flush_limit(3);
constexpr std::chrono::seconds shutdown_limit(5);

bool is_error(ncclResult_t result) {
  return result != ncclSuccess && result != ncclInProgress;
}

std::string explain(ncclResult_t result) {
  const std::string detail = ncclGetLastError(nullptr);
  return fmt::format("NCCL reports \"{}\"{}. NCCL_DEBUG=WARN shows more.",
                     ncclGetErrorString(result), detail.empty() ? "" : " (" + detail + ")");
}

void check_nccl(ncclResult_t result, const char* doing) {
  if (is_error(result)) throw CollectiveError(fmt::format("While {}, {}", doing, explain(result)));
}

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = ncclCommGetAsyncError(comm, &state);
  return result == ncclSuccess ? state : result;
}

// A kernel can end before its last bytes have left for a peer, and an abort would drop them.
bool flush_sends(ncclComm_t comm) {
  if (is_error(ncclCommFinalize(comm))) return false;
  poll_until([comm] { return state_of(comm) != ncclInProgress; }, Clock::now() + flush_limit);
  return state_of(comm) == ncclSuccess;
}

// Owns a non-blocking ncclComm_t, and puts a deadline on all that is done with it.
//
// | State   | `comm_` | `shutdown_`   | enqueue() |
// |---------|---------|---------------|-----------|
// | live    | set     | none          | works     |
// | aborted | null    | ncclCommAbort | throws    |
class Nccl {
 public:
  // One rank makes this, and all ranks pass it to the constructor.
  static std::string make_unique_id() {
    ncclUniqueId id{};
    check_nccl(ncclGetUniqueId(&id), "starting");
    return {id.internal, sizeof(id.internal)};
  }

  // Joins the other ranks, with the current device. `check_peers` throws to give that up.
  Nccl(const std::string& unique_id, int rank, int size, std::chrono::milliseconds timeout,
       const std::function<void()>& check_peers) {
    ncclUniqueId id{};
    unique_id.copy(id.internal, sizeof(id.internal));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    try {
      settle(ncclCommInitRankConfig(&comm_, size, id, rank, &config), "joining the other ranks",
             timeout, check_peers);
    } catch (const CollectiveError&) {
      abort();
      if (shutdown_) shutdown_->finish(shutdown_limit);
      throw;
    }
  }

  // Waits a few seconds for NCCL to shut down, which it does only once its graphs are gone.
  ~Nccl() {
    start_shutdown(true);
    if (shutdown_) shutdown_->finish(shutdown_limit);
  }

  // Makes `calls` one group, and returns once they are on their stream.
  void enqueue(const std::function<ncclResult_t(ncclComm_t)>& calls,
               std::chrono::milliseconds limit) {
    const std::scoped_lock one_group_at_a_time(enqueue_mutex_);
    ncclResult_t result = ncclSuccess;
    if (const std::scoped_lock lock(mutex_); comm_ != nullptr) {
      check_nccl(ncclGroupStart(), "starting a group");
      result = calls(comm_);
      const ncclResult_t ended = ncclGroupEnd();
      if (!is_error(result)) result = ended;
    }
    // A thread of NCCL's does the launch. Until it has, the stream must not be touched.
    settle(result, "starting a collective", limit);
  }

  std::optional<std::string> async_error() {
    const std::scoped_lock lock(mutex_);
    const ncclResult_t result = comm_ == nullptr ? ncclSuccess : state_of(comm_);
    if (!is_error(result)) return std::nullopt;
    return explain(result);
  }

  // Frees the GPU from stuck collectives. Returns at once.
  void abort() { start_shutdown(false); }

 private:
  ncclResult_t state() {
    const std::scoped_lock lock(mutex_);
    if (comm_ == nullptr) throw CollectiveError("The communicator was aborted.");
    return state_of(comm_);
  }

  void settle(ncclResult_t result, const char* doing, std::chrono::milliseconds limit,
              const std::function<void()>& check_peers = nullptr) {
    check_nccl(result, doing);
    const auto settled = [&] {
      result = state();
      if (result != ncclSuccess && check_peers) check_peers();
      return result != ncclInProgress;
    };
    if (!wait_for_peers(settled, limit)) {
      throw CollectiveError(
          fmt::format("While {}, NCCL waited {} for a peer. Another rank has "
                      "stalled or died: see its output.",
                      doing, format_seconds(limit)));
    }
    check_nccl(result, doing);
  }

  void start_shutdown(bool flush) {
    const std::scoped_lock lock(mutex_);
    if (comm_ == nullptr) return;
    shutdown_.emplace([comm = std::exchange(comm_, nullptr), flush] {
      // NCCL sets the device itself. A CUDA call of ours could block behind the stuck kernel.
      static_cast<void>(flush && flush_sends(comm) ? ncclCommDestroy(comm) : ncclCommAbort(comm));
    });
  }

  std::mutex enqueue_mutex_;  // held until a group has settled
  std::mutex mutex_;          // held in each use of `comm_`, never while waiting
  ncclComm_t comm_ = nullptr;
  std::optional<HelperThread> shutdown_;
};

ncclDataType_t nccl_type(at::ScalarType type) {
  static const std::map<at::ScalarType, ncclDataType_t> types{
      {at::kFloat, ncclFloat32},     {at::kDouble, ncclFloat64}, {at::kHalf, ncclFloat16},
      {at::kBFloat16, ncclBfloat16}, {at::kChar, ncclInt8},      {at::kInt, ncclInt32},
      {at::kLong, ncclInt64},
  };
  // Of the types that can be reduced, only Byte and Bool are left.
  return types.contains(type) ? types.at(type) : ncclUint8;
}

ncclRedOp_t nccl_reduction(Reduction reduction, at::ScalarType type) {
  if (reduction == Reduction::min) return ncclMin;
  // A sum of bools is their "or", and must stay 0 or 1.
  return reduction == Reduction::max || type == at::kBool ? ncclMax : ncclSum;
}

// A transfer as plain numbers. Asking a tensor for its address can throw, which must not happen
// inside an open group.
struct Call {
  explicit Call(const Transfer& transfer)
      : kind(transfer.kind),
        peer(transfer.peer),
        from(static_cast<char*>(transfer.source().data_ptr())),
        to(transfer.output.defined() ? static_cast<char*>(transfer.output.data_ptr()) : nullptr),
        bytes(transfer.source().nbytes()),
        results(transfer.output.defined() ? transfer.output.numel() : 0),
        type(nccl_type(transfer.source().scalar_type())),
        reduction(nccl_reduction(transfer.reduction, transfer.source().scalar_type())) {}

  ncclResult_t issue(int ranks, ncclComm_t comm, cudaStream_t stream) const {
    switch (kind) {
      case OperationKind::all_reduce:
      case OperationKind::barrier:
        return ncclAllReduce(from, to, results, type, reduction, comm, stream);
      case OperationKind::reduce:
        return ncclReduce(from, to, results, type, reduction, peer, comm, stream);
      case OperationKind::broadcast:
        return ncclBroadcast(from, to, bytes, ncclUint8, peer, comm, stream);
      case OperationKind::all_gather:
        return ncclAllGather(from, to, bytes, ncclUint8, comm, stream);
      case OperationKind::reduce_scatter:
        return ncclReduceScatter(from, to, results, type, reduction, comm, stream);
      case OperationKind::send:
        return ncclSend(from, bytes, ncclUint8, peer, comm, stream);
      case OperationKind::receive:
        return ncclRecv(to, bytes, ncclUint8, peer, comm, stream);
      case OperationKind::all_to_all:
        break;
    }
    const size_t each = bytes / ranks;
    ncclResult_t result = ncclSuccess;
    for (int rank = 0; rank < ranks && !is_error(result); ++rank) {
      result = ncclSend(from + rank * each, each, ncclUint8, rank, comm, stream);
      if (!is_error(result))
        result = ncclRecv(to + rank * each, each, ncclUint8, rank, comm, stream);
    }
    return result;
  }

  OperationKind kind;
  int peer;
  char* from;
  char* to;
  size_t bytes;
  size_t results;
  ncclDataType_t type;
  ncclRedOp_t reduction;
};

// Must come before NCCL's first use in the process, when it reads these variables.
void configure_nccl(Rendezvous& rendezvous, c10::Device device) {
  const Membership& membership = rendezvous.membership();
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, device.index()), "identifying the GPU");
  const RankSetup own{machine_id(), {properties.uuid.bytes, sizeof(properties.uuid.bytes)}};
  const std::vector<RankSetup> ranks = mapped(
      rendezvous.gather(fmt::format("set-up of {} GPU ranks", membership.size), own.encode()),
      &RankSetup::decode);
  for (const auto& [name, value] : nccl_variables(membership, ranks, Environment::read().share_gpu))
    set_variable_default(name, value);
}

class NcclBackend final : public Backend {
 public:
  NcclBackend(std::shared_ptr<Nccl> nccl, int ranks) : ranks_(ranks), nccl_(std::move(nccl)) {}

  void run(const Operation& operation, c10::Stream stream) override {
    const std::shared_ptr<Nccl> nccl = get();
    if (!nccl) throw CollectiveError("The communicator is closed.");
    const c10::cuda::CUDAGuard guard(stream.device());
    auto* const raw_stream = c10::cuda::CUDAStream(stream).stream();
    const std::vector<Call> calls(operation.transfers.begin(), operation.transfers.end());
    const auto issue_all = [&](ncclComm_t comm) {
      for (const Call& call : calls) {
        const ncclResult_t result = call.issue(ranks_, comm, raw_stream);
        if (is_error(result)) return result;
      }
      return ncclSuccess;
    };
    // Outside a capture the watchdog comes first, and can say more.
    nccl->enqueue(issue_all, *operation.timeout + std::chrono::seconds(2));
  }

  std::optional<std::string> async_error() override {
    const std::shared_ptr<Nccl> nccl = get();
    return nccl ? nccl->async_error() : std::nullopt;
  }

  void abort() override {
    if (const std::shared_ptr<Nccl> nccl = get()) nccl->abort();
  }

  std::shared_ptr<void> hold() override { return get(); }

  void close() override {
    std::shared_ptr<Nccl> last;  // shuts NCCL down after the lock is released, unless it is held
    const std::scoped_lock lock(mutex_);
    last.swap(nccl_);
  }

 private:
  std::shared_ptr<Nccl> get() {
    const std::scoped_lock lock(mutex_);
    return nccl_;
  }

  int ranks_;
  std::mutex mutex_;
  std::shared_ptr<Nccl> nccl_;
};

}  // namespace

std::unique_ptr<Backend> make_nccl_backend(Rendezvous& rendezvous, c10::Device device,
                                           std::chrono::milliseconds timeout,
                                           const std::function<void()>& check_peers) {
  int version = 0;
  static_cast<void>(ncclGetVersion(&version));  // fails only for a null pointer
  require_capturable_nccl(version);

  const c10::cuda::CUDAGuard guard(device);
  configure_nccl(rendezvous, device);
  const Membership& membership = rendezvous.membership();
  const std::vector<std::string> ids = rendezvous.gather(
      "set-up of NCCL", membership.rank == 0 ? Nccl::make_unique_id() : std::string());
  return std::make_unique<NcclBackend>(
      std::make_shared<Nccl>(ids[0], membership.rank, membership.size, timeout, check_peers),
      membership.size);
}

}  // namespace stepgraph
