#include "stepgraph/trainer/cli/command_line.h"

#include <algorithm>
#include <filesystem>
#include <new>

#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/collectives/launch.h"
#include "stepgraph/graphs/pipeline/pipeline.h"
#include "stepgraph/support/cuda.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/error.h"
#include "stepgraph/trainer/cli/common/commands.h"
#include "stepgraph/trainer/cli/train/run_folder.h"
#include "stepgraph/trainer/job/agreement.h"

namespace stepgraph::cli {
namespace {

bool wants_gpu(const Request& request) {
  if (request.command == Command::validate || request.device == "cpu") return false;
  if (request.device == "cuda" && gpu_count() == 0) {
    throw InputError(
        "--device cuda needs an NVIDIA GPU, and there is no usable one. Check the driver with "
        "nvidia-smi, or pass --device cpu.");
  }
  return gpu_count() > 0;
}

int start_ranks(int ranks, std::vector<std::string> arguments, const Console& console, bool saves) {
  LaunchOptions options;
  if (saves) options.time_to_save = std::chrono::minutes(10);
  arguments.insert(arguments.begin(), std::filesystem::read_symlink("/proc/self/exe"));
  return console.relay([&] { return launch_ranks(ranks, arguments, options); });
}

// A rank whose step file is bad meets the others all the same, or they would wait for it.
StepFile read_step_file(const Request& request, bool checks_paths, c10::Device device,
                        bool has_peers) {
  try {
    return (checks_paths ? load_step_file : describe_step_file)(request.file, request.overrides);
  } catch (const InputError& error) {
    if (!has_peers) throw;
    try {
      const auto ranks =
          Communicator::from_environment({.device = device, .timeout = std::chrono::seconds(30)});
      require_agreement(*ranks, "step files", {{"an error", error.what()}});
    } catch (const Error&) {
      // Ignore it: this rank's own error says more.
    }
    throw;
  }
}

int run_request(const Request& request, const std::vector<std::string>& arguments,
                Console& console) {
  const Environment environment = Environment::read();
  const bool is_rank = environment.rank.has_value();
  const int ranks = is_rank ? environment.world_size : request.ranks.value_or(1);
  if (is_rank && ranks > 1) console.set_rank(*environment.rank);
  if (request.ranks.value_or(ranks) != ranks) {
    throw InputError(fmt::format("--ranks is {}, but the launcher started {}. Leave --ranks out.",
                                 *request.ranks, ranks));
  }

  const bool on_gpu = wants_gpu(request);
  const bool has_file = request.command != Command::collectives;
  const bool predicts = request.command == Command::predict;
  if (predicts && ranks > 1) throw InputError("predict runs on one rank. Leave --ranks out.");
  const bool trains = request.command == Command::train;
  const bool saves = trains && !request.no_save;
  // Ranks look once they have met, so that all hear of a refusal.
  std::optional<std::filesystem::path> out;
  if (saves && !is_rank) out = existing_run_folder(request);
  if (out) RunFolder::check(*out, request.resume);
  const c10::Device device = on_gpu ? c10::Device(c10::kCUDA, gpu_of_this_rank()) : c10::kCPU;
  // Whether `train` needs the file's `weights` depends on its folder.
  const StepFile file =
      has_file ? read_step_file(request, !predicts && !trains, device,
                                is_rank && ranks > 1 && request.command != Command::validate)
               : StepFile();
  const Context context{request,
                        console,
                        file,
                        {.device = device,
                         .overrides = request.overrides,
                         .passes = {.disabled = request.disabled_passes},
                         .exclusive_weights = true},
                        ranks};
  if (request.command == Command::validate) return validate_command(context);

  // A misspelt pass is refused here, and not after the warm-up.
  if (!request.disabled_passes.empty()) run_passes({}, context.options.passes);
  if (request.simulate_link && (!on_gpu || ranks > 1)) {
    throw InputError("--simulate-link needs a GPU and a single rank.");
  }
  if (request.share_gpu) set_variable_default("STEPGRAPH_SHARE_GPU", "1");
  // Under torchrun a rank may see only its own GPU, so set-up compares the GPUs themselves.
  const bool shares = on_gpu && !is_rank && check_gpu_sharing(ranks);
  if (ranks > 1 && !is_rank) {
    const bool resumes = out && RunFolder::has_checkpoint(*out);
    if (has_file) check_input(load_step_file(request.file, overrides_of(request, resumes)), ranks);
    if (shares) console.note("Ranks share a GPU. The results are right, but it is very slow.");
    return start_ranks(ranks, arguments, console, saves);
  }
  if (!on_gpu && request.device.empty()) console.note("There is no GPU, so this runs on the CPU.");
  if (!has_file) return collectives_command(context);
  if (request.command == Command::train) return train_command(context);
  if (predicts) return predict_command(context);
  if (request.command == Command::verify) return verify_command(context);
  if (request.profile) return profile_command(context);
  return request.command == Command::plan ? plan_command(context) : bench_command(context);
}

}  // namespace

std::string Context::device_name() const {
  if (options.device->is_cpu()) return "cpu";
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, options.device->index()), "naming the GPU");
  return properties.name;
}

std::string Context::place() const {
  const std::string name = options.device->is_cpu() ? "the CPU" : device_name();
  return ranks > 1 ? fmt::format("{}, {} ranks", name, ranks) : name;
}

Json Context::place_object() const {
  return {{"device", options.device->is_cpu() ? "cpu" : "cuda"},
          {"device_name", device_name()},
          {"ranks", ranks}};
}

int run(const std::vector<std::string>& arguments, const std::string& version) {
  // Looked for before parsing, so that a bad flag is answered in JSON too.
  Console console(std::ranges::find(arguments, "--json") != arguments.end());
  try {
    const Request request = parse_request(arguments);
    if (request.command == Command::help) {
      console.print(request.help);
      console.answer({{"help", request.help}});
      return done;
    }
    if (request.command == Command::version) {
      console.print("stepgraph " + version + "\n");
      console.answer({{"version", version}});
      return done;
    }
    return run_request(request, arguments, console);
  } catch (const InputError& error) {
    console.fail(error.what());
    return bad_input;
  } catch (const c10::Error& error) {
    console.fail(error.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    console.fail("The host ran out of memory. Use a smaller batch, model or data set.");
  } catch (const std::exception& error) {
    console.fail(error.what());
  }
  return failed;
}

}  // namespace stepgraph::cli
