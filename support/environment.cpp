#include "stepgraph/support/environment.h"

#include <array>
#include <charconv>
#include <cstdlib>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

std::optional<std::string> text(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> count(const char* name) {
  const std::optional<std::string> value = text(name);
  if (!value) return std::nullopt;
  int number = 0;
  const char* end = value->data() + value->size();
  const auto [stop, error] = std::from_chars(value->data(), end, number);
  if (error != std::errc() || stop != end || number < 0) {
    throw InputError(
        fmt::format("{} is \"{}\". Set it to a whole number, 0 or more.", name, *value));
  }
  return number;
}

bool is_on(const char* name) {
  const std::string value = text(name).value_or("0");
  if (value != "0" && value != "1") {
    throw InputError(fmt::format("{} is \"{}\". Set it to 1 or 0.", name, value));
  }
  return value == "1";
}

std::optional<std::filesystem::path> find_cache_folder() {
  if (auto folder = text("STEPGRAPH_CACHE")) return *folder;
  if (auto folder = text("XDG_CACHE_HOME")) return std::filesystem::path(*folder) / "stepgraph";
  if (auto home = text("HOME")) return std::filesystem::path(*home) / ".cache" / "stepgraph";
  return std::nullopt;
}

// A program that starts several tasks, and the variables in which it tells each who it is.
struct Launcher {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_rank;
};

// Slurm is last, since mpirun starts its daemons through srun. SLURM_NTASKS is of no use: the one
// process of an sbatch script has it too.
constexpr std::array<Launcher, 4> launchers{{
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"},
    {"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
}};

struct Task {
  const char* launcher;
  int rank;
  int size;
  std::optional<int> local_rank;
};

std::optional<Task> find_task() {
  std::optional<Task> found;
  for (const Launcher& launcher : launchers) {
    const std::optional<int> rank = count(launcher.rank);
    const std::optional<int> size = count(launcher.size);
    if (!rank || !size) continue;
    // srun can set PMI's rank and size beside its own, and then only Slurm has the local rank.
    if (found && (found->local_rank || found->rank != rank || found->size != size)) break;
    found = {launcher.name, *rank, *size, count(launcher.local_rank)};
  }
  return found;
}

std::string fault_of(const Task& task, const Environment& environment) {
  if (environment.rank != task.rank || environment.world_size != task.size) {
    return fmt::format(
        "{} contradicts that. Unset it, or set both RANK and WORLD_SIZE in each task.",
        environment.rank != task.rank ? "RANK" : "WORLD_SIZE");
  }
  std::vector<std::string_view> missing;
  if (environment.master_address.empty()) missing.emplace_back("MASTER_ADDR");
  if (!environment.master_port) missing.emplace_back("MASTER_PORT");
  if (!task.local_rank && !text("LOCAL_RANK")) missing.emplace_back("LOCAL_RANK");
  if (missing.empty()) return {};
  return fmt::format(
      "they cannot train together without {}. Give every task MASTER_ADDR, the first task's "
      "machine, and MASTER_PORT, a free port there: `{} env MASTER_ADDR=node1 MASTER_PORT=29500 "
      "PROGRAM`. On one machine, you can also start one task with --ranks {}. For tasks that are "
      "meant to run apart, set WORLD_SIZE=1.",
      fmt::join(missing, " and "), task.launcher, task.size);
}

void adopt(const Task& task, Environment& environment) {
  const std::optional<int> size = count("WORLD_SIZE");
  if (task.size <= 1 || size == 1) return;
  if (environment.rank && size) {  // by hand, or by a launcher that this task runs
    if (environment.rank == task.rank && size == task.size && !text("LOCAL_RANK"))
      environment.local_rank = task.local_rank.value_or(0);
    return;
  }
  environment.rank = environment.rank.value_or(task.rank);
  environment.world_size = size.value_or(task.size);
  environment.local_rank = task.local_rank.value_or(environment.local_rank);
  if (const std::string fault = fault_of(task, environment); !fault.empty()) {
    environment.launch_fault =
        fmt::format("{} started {} tasks, of which this is number {}, but {}", task.launcher,
                    task.size, task.rank, fault);
  }
}

}  // namespace

Environment Environment::read() {
  Environment environment{
      .data_folder = text("STEPGRAPH_DATA"),
      .cache_folder = find_cache_folder(),
      .dump_folder = text("STEPGRAPH_DUMP"),
      .timing = is_on("STEPGRAPH_TIMING"),
      .share_gpu = is_on("STEPGRAPH_SHARE_GPU") || text("NCCL_HOSTID").has_value(),
      .rank = count("RANK"),
      .world_size = count("WORLD_SIZE").value_or(1),
      .local_rank = count("LOCAL_RANK").value_or(0),
      .local_world_size = count("LOCAL_WORLD_SIZE").value_or(1),
      .master_address = text("MASTER_ADDR").value_or(""),
      .master_port = count("MASTER_PORT"),
      .agent_store = text("TORCHELASTIC_USE_AGENT_STORE") == "True",
      .restart_count = count("TORCHELASTIC_RESTART_COUNT").value_or(0),
      .run_id = text("TORCHELASTIC_RUN_ID").value_or(""),
  };
  if (const std::optional<Task> task = find_task()) adopt(*task, environment);
  return environment;
}

bool nccl_registers_in_captures() {
  return text("NCCL_GRAPH_REGISTER") != "0";
}

// NCCL reads the variable in its first capture, or under NCCL_LOCAL_REGISTER=0 when it connects.
bool let_nccl_capture_alone() {
  if (text("NCCL_LOCAL_REGISTER") != "0") set_variable_default("NCCL_GRAPH_REGISTER", "0");
  return !nccl_registers_in_captures() && text("NCCL_GRAPH_MIXING_SUPPORT") != "0";
}

bool nccl_orders_launches() {
  return text("NCCL_LAUNCH_ORDER_IMPLICIT") == "1";
}

bool is_tf32_allowed() {
  return text("NVIDIA_TF32_OVERRIDE") != "0";
}

std::map<std::string, std::string> inherited_variables() {
  std::map<std::string, std::string> variables;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view line(*entry);
    const size_t equals = line.find('=');
    if (equals == std::string_view::npos) continue;
    variables.emplace(line.substr(0, equals), line.substr(equals + 1));
  }
  return variables;
}

void set_variable_default(const std::string& name, const std::string& value) {
  if (!text(name.c_str())) setenv(name.c_str(), value.c_str(), 1);
}

}  // namespace stepgraph
