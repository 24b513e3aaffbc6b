#include "stepgraph/collectives/common/membership.h"

#include <fmt/format.h>

#include "stepgraph/support/cuda.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/error.h"

namespace stepgraph {

Membership Membership::from_environment() {
  const Environment environment = Environment::read();
  if (!environment.launch_fault.empty()) throw InputError(environment.launch_fault);
  if (environment.world_size > 1 &&
      (!environment.rank || !environment.master_port || environment.master_address.empty())) {
    throw InputError(
        fmt::format("WORLD_SIZE is {}, but RANK, MASTER_ADDR and MASTER_PORT are not all set. "
                    "Start the ranks with --ranks or torchrun, or unset WORLD_SIZE.",
                    environment.world_size));
  }
  return {.rank = environment.rank.value_or(0),
          .size = environment.world_size,
          .host = environment.master_address,
          .port = environment.master_port.value_or(0),
          .store_is_hosted = environment.agent_store,
          .generation = environment.restart_count,
          .launcher_generation =
              environment.agent_store ? std::optional(environment.restart_count) : std::nullopt};
}

void Membership::validate() const {
  if (rank < 0 || rank >= size) {
    throw InputError(fmt::format(
        "There is no rank {} in a group of {}. RANK counts from 0 and stays below WORLD_SIZE.",
        rank, size));
  }
  if (size > 1 && (port < 1 || port > 65535)) {
    throw InputError(
        fmt::format("The store's port is {}. Set MASTER_PORT to one from 1 to 65535.", port));
  }
}

int gpu_of_this_rank() {
  const int gpus = gpu_count();
  if (gpus == 0) throw CudaError("There is no usable GPU. Check the driver, or run on the CPU.");
  return Environment::read().local_rank % gpus;
}

bool check_gpu_sharing(int ranks) {
  if (ranks <= gpu_count()) return false;
  if (!Environment::read().share_gpu) refuse_gpu_sharing(ranks, gpu_count());
  return true;
}

void refuse_gpu_sharing(int ranks, int gpus) {
  throw InputError(
      fmt::format("{} ranks would share {} GPU{}. Give each rank its own. To test on fewer, which "
                  "is very slow, "
                  "pass --share-gpu or set STEPGRAPH_SHARE_GPU=1.",
                  ranks, gpus, gpus > 1 ? "s" : ""));
}

}  // namespace stepgraph
