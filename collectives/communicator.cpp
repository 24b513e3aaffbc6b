#include "stepgraph/collectives/communicator.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include <fmt/format.h>

#include "stepgraph/collectives/deferred_work.h"
#include "stepgraph/collectives/engine/engine.h"
#include "stepgraph/collectives/operators.h"
#include "stepgraph/collectives/step.h"
#include "stepgraph/support/cuda.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/host_hooks.h"
#include "stepgraph/torch_compat/dispatch_hook.h"

namespace stepgraph {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<int64_t, std::weak_ptr<Communicator>> communicators;
  std::atomic<int64_t> next_id = 0;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

c10::Device resolve(c10::Device device) {
  if (device.is_cpu()) return c10::kCPU;
  if (!device.is_cuda()) {
    throw InputError(fmt::format("Collectives do not run on {}. Use cpu or cuda.", device.str()));
  }
  if (!device.has_index()) return {c10::kCUDA, static_cast<c10::DeviceIndex>(gpu_of_this_rank())};
  if (device.index() >= gpu_count()) {
    throw InputError(
        fmt::format("There is no {} among this machine's {} GPUs. Choose another device.",
                    device.str(), gpu_count()));
  }
  return device;
}

CommunicatorOptions checked(CommunicatorOptions options, int ranks) {
  if (options.timeout.count() <= 0 || options.timeout > longest_timeout) {
    throw InputError(
        fmt::format("The collectives' timeout is {}. Set it above 0 and at most a year.",
                    format_seconds(options.timeout)));
  }
  if (!options.device && options.stream) options.device = options.stream->device();
  if (!options.device) options.device = gpu_count() > 0 ? c10::kCUDA : c10::kCPU;
  options.device = resolve(*options.device);
  if (options.stream && resolve(options.stream->device()) != *options.device) {
    throw InputError(fmt::format("A communicator on {} cannot run on a stream of {}.",
                                 options.device->str(), options.stream->device().str()));
  }
  if (options.simulated_link && (ranks > 1 || !options.device->is_cuda())) {
    throw InputError("A simulated link needs a single rank, on a GPU.");
  }
  return options;
}

// A barrier is there for the host, and a tape knows of no stream but the current one.
bool can_wait_on_tape(const Operation& operation, const CallOptions& options) {
  return !options.after_stream && options.after_event == nullptr && operation.bytes() > 0 &&
         std::ranges::count(operation.transfers, OperationKind::barrier, &Transfer::kind) == 0;
}

// The other ranks may be waiting for a collective that this one has put off.
void before_waiting_for_ranks() {
  HostHooks::run_waiting_work("a wait for other ranks", HostHooks::Next::wait);
}

}  // namespace

std::shared_ptr<Communicator> Communicator::from_environment(const CommunicatorOptions& options) {
  return connect(Membership::from_environment(), options);
}

std::shared_ptr<Communicator> Communicator::connect(const Membership& membership,
                                                    const CommunicatorOptions& options) {
  membership.validate();
  before_waiting_for_ranks();
  return join(membership, options, nullptr, nullptr);
}

std::shared_ptr<Communicator> Communicator::join(const Membership& membership,
                                                 const CommunicatorOptions& options,
                                                 const Engine* parent,
                                                 std::unique_ptr<Backend> stock) {
  Registry& known = registry();
  std::shared_ptr<Communicator> communicator(new Communicator(std::make_unique<Engine>(
      known.next_id++, membership, checked(options, membership.size), parent, std::move(stock))));
  const std::scoped_lock lock(known.mutex);
  std::erase_if(known.communicators, [](const auto& entry) { return entry.second.expired(); });
  known.communicators.emplace(communicator->id(), communicator);
  return communicator;
}

std::shared_ptr<Communicator> Communicator::find(int64_t id) {
  Registry& known = registry();
  const std::scoped_lock lock(known.mutex);
  if (const auto found = known.communicators.find(id); found != known.communicators.end()) {
    if (std::shared_ptr<Communicator> communicator = found->second.lock()) return communicator;
  }
  throw CollectiveError(fmt::format(
      "Communicator {} does not exist. Keep a communicator for as long as it is used.", id));
}

std::vector<std::shared_ptr<Communicator>> Communicator::all() {
  std::vector<std::shared_ptr<Communicator>> alive;
  Registry& known = registry();
  const std::scoped_lock lock(known.mutex);
  for (const auto& [id, weak] : known.communicators) {
    if (auto communicator = weak.lock()) alive.push_back(std::move(communicator));
  }
  return alive;
}

std::shared_ptr<Communicator> Communicator::oldest_own() {
  for (std::shared_ptr<Communicator>& each : all()) {
    if (!each->engine().closed() && !each->engine().is_stock()) return std::move(each);
  }
  return nullptr;
}

Communicator::Communicator(std::unique_ptr<Engine> engine) : engine_(std::move(engine)) {}

Communicator::~Communicator() = default;

int64_t Communicator::id() const {
  return engine_->id();
}

int Communicator::rank() const {
  return engine_->membership().rank;
}

int Communicator::size() const {
  return engine_->membership().size;
}

bool Communicator::has_peers() const {
  return size() > 1 || engine_->options().simulated_link;
}

c10::Device Communicator::device() const {
  return engine_->device();
}

c10::Stream Communicator::stream() const {
  return engine_->stream();
}

Work Communicator::all_reduce(at::TensorList tensors, Reduction reduction,
                              const CallOptions& options) {
  return run(Coalesced().all_reduce(tensors, reduction), options);
}

Work Communicator::reduce(at::TensorList tensors, int root, Reduction reduction,
                          const CallOptions& options) {
  return run(Coalesced().reduce(tensors, root, reduction), options);
}

Work Communicator::broadcast(at::TensorList tensors, int root, const CallOptions& options) {
  return run(Coalesced().broadcast(tensors, root), options);
}

Work Communicator::all_gather(const at::Tensor& output, const at::Tensor& input,
                              const CallOptions& options) {
  return run(Coalesced().all_gather(output, input), options);
}

Work Communicator::reduce_scatter(const at::Tensor& output, const at::Tensor& input,
                                  Reduction reduction, const CallOptions& options) {
  return run(Coalesced().reduce_scatter(output, input, reduction), options);
}

Work Communicator::all_to_all(const at::Tensor& output, const at::Tensor& input,
                              const CallOptions& options) {
  return run(Coalesced().all_to_all(output, input), options);
}

Work Communicator::send(const at::Tensor& tensor, int peer, const CallOptions& options) {
  return run(Coalesced().send(tensor, peer), options);
}

Work Communicator::receive(const at::Tensor& tensor, int peer, const CallOptions& options) {
  return run(Coalesced().receive(tensor, peer), options);
}

Work Communicator::barrier(const CallOptions& options) {
  return run(Coalesced({.transfers = {{.kind = OperationKind::barrier}}}), options);
}

Work Communicator::run(const Coalesced& group, const CallOptions& options) {
  Operation operation = group.operation();
  if (options.timeout) operation.timeout = options.timeout;
  const bool is_followed = HostHooks::has_tape() && DispatchHook::sees_calls();
  const bool cannot_capture_alone =
      is_followed && device().is_cuda() && size() > 1 && nccl_registers_in_captures();
  const bool waits = is_followed && !cannot_capture_alone && can_wait_on_tape(operation, options);
  std::optional<HostHooks::AtOnce> its_own_calls_run_at_once;
  if (is_followed && !waits) {
    HostHooks::run_waiting_work(cannot_capture_alone ? "a collective under NCCL_GRAPH_REGISTER"
                                                     : "a barrier, or a collective with `after`",
                                HostHooks::Next::collective);
    its_own_calls_run_at_once.emplace();
  }
  DryRun* dry_run = DryRun::current();
  if (!waits && dry_run == nullptr) return engine_->submit(std::move(operation), options);

  check();
  operation.validate(device(), rank(), size());
  if (dry_run != nullptr) dry_run->use(id()).takes_part = true;
  call_operator(operation, id());
  if (!is_followed) return engine_->stand_in();
  operation.bump_versions();
  return deferred_work(*this, operation);
}

std::vector<std::string> Communicator::exchange(const std::string& value) {
  before_waiting_for_ranks();
  return engine_->exchange("exchange", value);
}

std::shared_ptr<Communicator> Communicator::split(int color) {
  before_waiting_for_ranks();
  const std::string own = std::to_string(color);
  const std::vector<std::string> colors = engine_->exchange("split", own);
  const std::string key = engine_->next_split_key() + own + "/";
  if (color < 0) return nullptr;

  const Membership& parent = engine_->membership();
  Membership membership{
      .size = 0, .host = parent.host, .port = parent.port, .store_is_hosted = true, .key = key};
  for (int member = 0; member < size(); ++member) {
    if (colors[member] != own) continue;
    if (member == rank()) membership.rank = membership.size;
    membership.world_ranks.push_back(parent.world_rank(member));
    ++membership.size;
  }
  membership.world_size = std::max(parent.size, parent.world_size);
  return join(membership, engine_->options(), engine_.get(), nullptr);
}

Work Communicator::watch(c10::Stream stream, std::string label) {
  before_waiting_for_ranks();
  return engine_->watch(stream, std::move(label));
}

void Communicator::enable_timing() {
  engine_->journal()->set_timing(true);
}

void Communicator::disable_timing() {
  engine_->journal()->set_timing(false);
}

bool Communicator::timing() const {
  return engine_->journal()->timing();
}

void Communicator::on_complete(Hook hook) {
  if (!hook) throw InputError("on_complete needs a function to call.");
  engine_->journal()->add_hook(std::move(hook));
}

void Communicator::check() const {
  engine_->check();
}

void Communicator::close() {
  before_waiting_for_ranks();
  engine_->close();
}

}  // namespace stepgraph
