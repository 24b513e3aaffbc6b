#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <fmt/format.h>

#include "stepgraph/collectives/backends/backend.h"
#include "stepgraph/collectives/backends/nccl.h"
#include "stepgraph/collectives/backends/nccl_variables.h"
#include "stepgraph/support/cuda.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

ncclDataType_t nccl_type(at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return ncclFloat32;
    case at::kDouble:
      return ncclFloat64;
    case at::kHalf:
      return ncclFloat16;
    case at::kBFloat16:
      return ncclBfloat16;
    case at::kChar:
      return ncclInt8;
    case at::kInt:
      return ncclInt32;
    case at::kLong:
      return ncclInt64;
    default:  // of the types that can be reduced, only Byte and Bool are left
      return ncclUint8;
  }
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
  const RankSetup own =
      RankSetup::of_this_process({properties.uuid.bytes, sizeof(properties.uuid.bytes)});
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
