#include <ATen/ATen.h>
#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/executor/optim/adopted.h"
#include "stepgraph/executor/optim/parameter_shard.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/cuda.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/trainer/formats/tensor_file.h"
#include "stepgraph/trainer/job/checkpoint.h"

namespace stepgraph::checkpoint {
namespace {

namespace fs = std::filesystem;

// A copy on the GPU holds training up for far less time than one to the host. It may take half of
// what is free.
class Copier {
 public:
  explicit Copier(c10::Device device) : room_(device.is_cuda() ? spare_bytes(device) / 2 : 0) {}

  at::Tensor operator()(const at::Tensor& tensor) {
    room_ -= static_cast<int64_t>(tensor.nbytes());
    if (room_ < 0 && tensor.is_cuda()) return tensor.detach().cpu();
    return tensor.detach().clone(at::MemoryFormat::Contiguous);
  }

 private:
  int64_t room_;
};

// Only the first rank keeps them.
std::vector<NamedTensor> copy_weights(Job& job, Copier& copy) {
  std::map<const c10::TensorImpl*, at::Tensor> copies;  // a tied weight has several names
  std::vector<NamedTensor> weights = job.model().state_dict();
  for (auto& [name, tensor] : weights) {
    const auto [made, is_new] = copies.try_emplace(tensor.unsafeGetTensorImpl());
    if (is_new) {
      const at::Tensor whole = whole_of(tensor, tensor);
      if (job.rank() == 0) made->second = copy(whole);
    }
    tensor = made->second;
  }
  return weights;
}

void add_optimizer(Job& job, Copier& copy, Snapshot& snapshot) {
  const std::shared_ptr<AdoptedOptimizer> optimizer = AdoptedOptimizer::of(*job.optimizer());
  optimizer->allocate();
  optimizer->pull();
  snapshot.manifest.optimizer = optimizer->name();
  const std::vector<std::string> prefixes = optimizer_prefixes(job, *optimizer);
  for (size_t i = 0; i < prefixes.size(); ++i) {
    const auto [count, moments] = optimizer->saved(i);
    if (job.rank() != 0) continue;
    snapshot.state.push_back({prefixes[i] + "step", copy(count)});
    for (size_t m = 0; m < moments.size(); ++m) {
      snapshot.state.push_back({prefixes[i] + optimizer->moment_names(i)[m], copy(moments[m])});
    }
  }
  if (job.guard() == nullptr) return;
  for (const auto& [name, tensor] : job.guard()->state()) {
    snapshot.state.push_back({std::string(guard_prefix) + name, copy(tensor)});
  }
}

void add_random_states(const Job& job, Snapshot& snapshot) {
  const at::Tensor own = at::globalContext().defaultGenerator(job.device()).get_state();
  std::vector<std::string> all{{static_cast<const char*>(own.const_data_ptr()), own.nbytes()}};
  if (job.communicator()) all = job.communicator()->exchange(all[0]);
  for (int rank = 0; rank < job.ranks(); ++rank) {
    snapshot.state.push_back(
        {random_state_name(rank),
         at::from_blob(all[rank].data(), {std::ssize(all[rank])}, at::kByte).clone()});
  }
}

void write_files(Snapshot& snapshot, const fs::path& folder) {
  for (auto& [name, tensor] : snapshot.weights) {
    tensor = tensor.cpu();
    if (tensor.isfinite().all().item<bool>()) continue;
    throw Error(fmt::format(
        "{} is not finite at step {}, so that step is not saved. Lower optimizer.lr, or "
        "set optimizer.skip.",
        name, snapshot.manifest.step));
  }
  auto& files = snapshot.manifest.files;
  files[weights_name] = formats::write_tensors(folder / weights_name, std::move(snapshot.weights),
                                               to_text(about_weights(snapshot.manifest)));
  files[state_name] = formats::write_tensors(folder / state_name, std::move(snapshot.state));
  write_atomically(folder / manifest_name, to_text(snapshot.manifest));
  sync_folder(folder);
}

}  // namespace

std::optional<Snapshot> take_snapshot(Job& job) {
  const c10::DeviceGuard on_device(job.device());
  const Job::Position position = job.position();
  Snapshot snapshot{.manifest = {.step = position.steps,
                                 .rows_drawn = position.rows_drawn,
                                 .position = position.data,
                                 .ranks = job.ranks(),
                                 .device = job.device().is_cuda() ? "cuda" : "cpu",
                                 .settings = settings_of(job),
                                 .layout = job.dataset().layout(),
                                 .split_seed = job.dataset().split_seed(),
                                 .layers = job.model().summary().outline},
                    .device = job.device()};
  Copier copy(job.device());
  snapshot.weights = copy_weights(job, copy);
  if (job.optimizer() != nullptr) add_optimizer(job, copy, snapshot);
  add_random_states(job, snapshot);
  // An aborted gather leaves wrong values, and this throws then.
  if (job.communicator()) job.communicator()->barrier().synchronize();
  if (job.device().is_cuda()) c10::cuda::getCurrentCUDAStream().synchronize();
  if (job.rank() != 0) return std::nullopt;
  return snapshot;
}

void write(Snapshot snapshot, const fs::path& folder) {
  const c10::DeviceGuard on_device(snapshot.device);
  const CudaStream stream = snapshot.device.is_cuda() ? make_stream(Priority::low) : CudaStream();
  c10::OptionalStreamGuard on_stream;
  if (stream)
    on_stream.reset_stream(c10::cuda::getStreamFromExternal(stream.get(), snapshot.device.index()));

  const fs::path whole = folder.has_filename() ? folder : folder.parent_path();
  const fs::path draft = whole.string() + unfinished_suffix;
  std::error_code ignored;
  if (fs::exists(whole, ignored) && !fs::is_empty(whole, ignored)) {
    throw InputError(
        fmt::format("{} exists. Save the checkpoint to a new folder.", whole.string()));
  }
  try {
    fs::create_directories(draft);
    write_files(snapshot, draft);
    fs::rename(draft, whole);
    sync_folder(whole.parent_path());
  } catch (const fs::filesystem_error& error) {
    fs::remove_all(draft, ignored);
    throw Error(fmt::format("Cannot write {}: {}.", whole.string(), error.code().message()));
  } catch (...) {
    fs::remove_all(draft, ignored);
    throw;
  }
}

void save(Job& job, const fs::path& folder) {
  std::optional<Snapshot> snapshot = take_snapshot(job);
  const auto tell = [&](const std::string& failure) {
    return job.communicator() ? job.communicator()->exchange(failure).front() : failure;
  };
  try {
    if (snapshot) write(std::move(*snapshot), folder);
  } catch (const std::exception& error) {
    tell(error.what());
    throw;
  }
  if (const std::string failure = tell(""); !failure.empty()) throw Error(failure);
}

// What saving and restoring have to agree on.

std::vector<std::string> optimizer_prefixes(Job& job, const AdoptedOptimizer& optimizer) {
  std::map<const c10::TensorImpl*, std::string> names;
  for (const auto& [name, tensor] : job.model().named_parameters())
    names[tensor.unsafeGetTensorImpl()] = name;
  return mapped(optimizer.parameters(), [&](const at::Tensor& parameter) {
    return fmt::format("optimizer.{}.", names.at(parameter.unsafeGetTensorImpl()));
  });
}

std::string random_state_name(int rank) {
  return fmt::format("random.{}", rank);
}

std::map<std::string, std::string> settings_of(const Job& job) {
  const StepFile& file = job.file();
  std::map<std::string, std::string> settings{
      {"seed", std::to_string(file.seed)},
      {"precision", std::string(name_of(file.precision))},
      {model_setting, layers_checksum(file)},
      {scale_setting, fmt::to_string(file.data.scale)},
      {"data.shuffle", fmt::to_string(file.data.shuffle)},
      {held_out_count_setting, std::to_string(job.dataset().rows(Split::validation))},
      {training_count_setting, std::to_string(job.dataset().rows(Split::train))},
      {"rows in a step", std::to_string(file.data.batch * job.ranks() * file.train.accumulate)}};
  if (!file.optimizer) return settings;
  using Kind = RateSchedule::Kind;
  const RateSchedule& schedule = file.optimizer->schedule;
  std::string course = "constant";
  if (schedule.kind == Kind::step) {
    course = fmt::format("times {} every {} steps", schedule.gamma, schedule.every);
  } else if (schedule.kind != Kind::constant) {
    course = fmt::format("{} to {} of the rate at step {}",
                         schedule.kind == Kind::linear ? "linear" : "cosine", schedule.final_factor,
                         schedule.steps);
  }
  const GroupSettings& defaults = file.optimizer->defaults;
  settings["optimizer.lr"] = fmt::to_string(defaults.lr);
  settings["optimizer.weight_decay"] = fmt::to_string(defaults.weight_decay);
  for (const auto& [key, numbers] : defaults.own) {
    settings["optimizer." + key] =
        numbers.size() == 1 ? fmt::to_string(numbers[0]) : fmt::to_string(numbers);
  }
  settings["optimizer.clip"] =
      file.optimizer->clip ? fmt::to_string(*file.optimizer->clip) : "none";
  settings["schedule"] = fmt::format("{}, with warmup {}", course, schedule.warmup);
  return settings;
}

}  // namespace stepgraph::checkpoint
