// A rank's place: in its group, and on its machine's GPUs.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace c10d {
class Store;
}

namespace stepgraph {

/// Who this rank is, and where it meets the others. A single rank needs no store.
struct Membership {
  int rank = 0;
  int size = 1;
  std::string host = "127.0.0.1";  ///< of the store
  int port = 0;
  bool store_is_hosted = false;  ///< by a launcher; if not, rank 0 hosts it
  int generation = 0;            ///< tells restarts apart in a store that outlives them

  // Only for a sub-group.
  std::string key;               ///< tells it from other groups in the store
  std::vector<int> world_ranks;  ///< its ranks' numbers among all, which messages use

  /// Launchers on several nodes count restarts differently. So while `generation` is this, the
  /// ranks tell restarts apart through the store, and making a communicator waits for all of them.
  std::optional<int> launcher_generation;

  int world_size = 0;  ///< of a sub-group: the count of all ranks

  /// Of a group of torch.distributed, which is only watched. Its ranks never meet there, and each
  /// begins and ends when it likes.
  std::shared_ptr<c10d::Store> stock_store;

  int world_rank(int member) const { return world_ranks.empty() ? member : world_ranks[member]; }
  int own_world_rank() const { return world_rank(rank); }

  /// What the launcher set. Throws InputError if that is incomplete.
  static Membership from_environment();

  /// Throws InputError if the rank or the port is out of range.
  void validate() const;
};

/// The CUDA device that this rank uses: LOCAL_RANK, wrapped round if ranks outnumber GPUs.
/// Throws CudaError if there is no GPU.
int gpu_of_this_rank();

/// Throws InputError if `ranks` on this machine outnumber its GPUs, unless STEPGRAPH_SHARE_GPU asks
/// for that. Returns whether they do.
bool check_gpu_sharing(int ranks);
[[noreturn]] void refuse_gpu_sharing(int ranks, int gpus);

}  // namespace stepgraph
