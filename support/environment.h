#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace stepgraph {

/// Every environment variable that stepgraph reads.
struct Environment {
  /// STEPGRAPH_DATA: a folder to look in for a data file that is not where its step file says.
  std::optional<std::filesystem::path> data_folder;
  /// STEPGRAPH_CACHE, else `stepgraph` in XDG_CACHE_HOME or ~/.cache: compiled kernels.
  std::optional<std::filesystem::path> cache_folder;
  /// STEPGRAPH_DUMP: a folder that gets the program after each pass.
  std::optional<std::filesystem::path> dump_folder;
  /// STEPGRAPH_TIMING: communicators start with timing on.
  bool timing = false;
  /// STEPGRAPH_SHARE_GPU, or an NCCL_HOSTID of the user's: several ranks may use one GPU.
  bool share_gpu = false;

  // What torchrun and `--ranks` set. Under srun or mpirun, their variables stand in for the first
  // three where those are not set.
  std::optional<int> rank;         ///< RANK
  int world_size = 1;              ///< WORLD_SIZE
  int local_rank = 0;              ///< LOCAL_RANK
  int local_world_size = 1;        ///< LOCAL_WORLD_SIZE
  std::string master_address;      ///< MASTER_ADDR
  std::optional<int> master_port;  ///< MASTER_PORT
  bool agent_store = false;        ///< TORCHELASTIC_USE_AGENT_STORE
  int restart_count = 0;           ///< TORCHELASTIC_RESTART_COUNT
  std::string run_id;              ///< TORCHELASTIC_RUN_ID
  /// Why the tasks of srun or mpirun cannot be joined, and how to launch them. Empty if they can.
  std::string launch_fault;

  /// Reads them now. Throws InputError for a value that makes no sense.
  static Environment read();
};

/// False if NVIDIA_TF32_OVERRIDE is 0, which turns TF32 off whatever torch's switches say.
bool is_tf32_allowed();

/// False once NCCL_GRAPH_REGISTER is 0. If true, a capture may wait for the other ranks.
bool nccl_registers_in_captures();

/// Turns that registration off unless the user has chosen. Returns whether a communicator that
/// exists already can then be captured by one rank alone, and be used eagerly beside its graphs.
bool let_nccl_capture_alone();

/// Whether NCCL starts the collectives of all communicators in the order in which they were issued.
bool nccl_orders_launches();

/// Every variable of this process, to hand on to a child.
std::map<std::string, std::string> inherited_variables();

/// Sets a variable for a library that takes the setting in no other way, unless the user has.
void set_variable_default(const std::string& name, const std::string& value);

}  // namespace stepgraph
