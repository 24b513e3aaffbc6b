// Which folder `train` saves to.
#include <fstream>
#include <iterator>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/trainer/cli/train/run_folder.h"
#include "stepgraph/trainer/stepfile/syntax/node.h"

namespace stepgraph::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* runs_name = "runs";
constexpr const char* origin_name = ".origin";

std::string prefix_of(const Request& request) {
  return fs::path(request.file).stem().string() + "-";
}

// What tells one run from another. Step files in different folders may share a name, and how long a
// run goes on and how often it reports do not make it another.
std::string origin_of(const Request& request) {
  std::vector<std::string> overrides = request.overrides;
  std::erase_if(overrides, [](const std::string& change) {
    return change.starts_with("checkpoints") || change.starts_with("train.steps=") ||
           change.starts_with("train.epochs=") || change.starts_with("train.patience=") ||
           change.starts_with("train.log_every=") || change.starts_with("train.validate_every=");
  });
  std::error_code ignored;
  return fmt::format("{:?}\n{}\n", fs::proximate(request.file, ignored).string(), overrides);
}

std::map<int64_t, fs::path, std::greater<>> numbered_runs(const Request& request) {
  const std::string prefix = prefix_of(request);
  std::map<int64_t, fs::path, std::greater<>> runs;
  std::error_code ignored;
  for (const fs::path& entry : fs::directory_iterator(runs_name, ignored)) {
    const std::string name = entry.filename();
    if (!name.starts_with(prefix)) continue;
    if (const auto number = parse_index(name.substr(prefix.size()))) runs[*number] = entry;
  }
  return runs;
}

// The newest of the same origin, so that each run of a sweep finds its own. An attempt that failed
// before its first step does not hide the run before it.
std::optional<fs::path> earlier_run(const Request& request) {
  for (const auto& [number, folder] : numbered_runs(request)) {
    std::ifstream stream(folder / origin_name);
    if (std::string(std::istreambuf_iterator<char>(stream), {}) != origin_of(request)) continue;
    if (RunFolder::is_own_restart(folder) || (request.resume && RunFolder::has_begun(folder)))
      return folder;
  }
  return std::nullopt;
}

// A run's `checkpoints`, or its newest checkpoint, stands for the run. Going on inside an older one
// would put the new checkpoints into a folder that the run may remove.
fs::path run_around(const fs::path& out) {
  if (!fs::is_directory(out)) return out;
  const fs::path real = fs::canonical(out);
  if (real.filename() == checkpoint::Manager::name && RunFolder::has_begun(real.parent_path()) &&
      !RunFolder::has_begun(real)) {
    return fs::proximate(real.parent_path());
  }
  if (!checkpoint::is_checkpoint(real) || !checkpoint::is_checkpoint_name(real.filename()) ||
      real.parent_path().filename() != checkpoint::Manager::name) {
    return out;
  }
  fs::path run = fs::proximate(real.parent_path().parent_path());
  const auto pass_over = [](const fs::path&, const checkpoint::DamageError&) {};
  const checkpoint::Found newest = checkpoint::find(run, pass_over);
  if (newest.manifest.step == checkpoint::check(out).step) return run;
  throw InputError(fmt::format(
      "{0} is a checkpoint of the run {1}, which has a newer one, of step {2}. To go on from that, "
      "pass --out {1}. To go back, copy this one with `cp -rL {0} NEW`, and pass --out NEW.",
      out.string(), run.string(), newest.manifest.step));
}

}  // namespace

std::optional<fs::path> existing_run_folder(const Request& request) {
  if (request.out.empty()) return earlier_run(request);
  return request.resume ? run_around(request.out) : fs::path(request.out);
}

fs::path make_run_folder(const Request& request) {
  const auto runs = numbered_runs(request);
  std::error_code error;
  fs::create_directory(runs_name, error);
  // Another command may take a number first.
  for (int64_t number = runs.empty() ? 1 : runs.begin()->first + 1; !error; ++number) {
    fs::path folder = fs::path(runs_name) / fmt::format("{}{}", prefix_of(request), number);
    if (!fs::create_directory(folder, error)) continue;
    write_atomically(folder / origin_name, origin_of(request));
    return folder;
  }
  throw InputError(fmt::format(
      "Cannot make a folder for the run in {}/: {}. Name another with --out, or pass --no-save.",
      runs_name, error.message()));
}

std::vector<std::string> overrides_of(const Request& request, bool has_checkpoint) {
  std::vector<std::string> overrides = request.overrides;
  if (has_checkpoint) overrides.emplace_back("weights=null");
  return overrides;
}

}  // namespace stepgraph::cli
