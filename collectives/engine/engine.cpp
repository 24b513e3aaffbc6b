#include "stepgraph/collectives/engine/engine.h"

#include <algorithm>
#include <exception>
#include <utility>

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>

#include "stepgraph/collectives/engine/lanes.h"
#include "stepgraph/collectives/watchdog/waiting.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

constexpr std::chrono::milliseconds short_wait(2000);

}  // namespace

Engine::Engine(int64_t id, const Membership& membership, const CommunicatorOptions& options,
               const Engine* parent, std::unique_ptr<Backend> stock)
    : id_(id),
      options_(options),
      family_(parent != nullptr ? parent->family_ : std::make_shared<Family>()),
      rendezvous_(membership, options.timeout),
      backend_(std::move(stock)) {
  try {
    set_up();
  } catch (const std::exception& error) {
    rendezvous_.leave({.failure = error.what()});
    throw;
  }
  const std::scoped_lock lock(family_->mutex);
  family_->members.push_back(health_);
}

void Engine::set_up() {
  if (membership().size > 1) {
    if (!is_stock()) rendezvous_.announce(lifeline_.emplace(membership()).place());
    peers_.emplace(membership(), rendezvous_.prefix());
  }
  if (device().is_cuda()) at::globalContext().lazyInitDevice(c10::kCUDA);
  const c10::DeviceGuard guard(device());
  barrier_token_ = at::zeros({1}, at::dtype(at::kInt).device(device()));
  if (device().is_cuda()) lanes_ = std::make_shared<Lanes>(options_);
  const auto ring = lanes_ ? std::shared_ptr<device::MarkRing>(lanes_, lanes_->ring())
                           : std::make_shared<device::MarkRing>();
  abort_flag_ =
      lanes_ ? std::shared_ptr<int>(lanes_, lanes_->abort_flag()) : std::make_shared<int>();
  journal_ = std::make_shared<Journal>(ring, abort_flag_, health_, Environment::read().timing);
  completions_ = std::make_shared<CompletionSource>(journal_);
  if (!backend_ && membership().size == 1) {
    backend_ = make_local_backend(options_.simulated_link, device());
  } else if (!backend_) {
    backend_ = lanes_ ? make_nccl_backend(rendezvous_, device(), options_.timeout,
                                          [this] { check_peers(); })
                      : make_cpu_backend(rendezvous_, [well = health_] { return well->failing(); });
  }
  watchdog_.emplace(membership(), options_.timeout, *health_, *journal_,
                    static_cast<Surroundings&>(*this));
}

void Engine::check_peers() const {
  const RollCall roll = peers_->listen();
  if (roll.store_is_gone && !roll.words.contains(0))
    throw CollectiveError("The store is gone, so rank 0 or the launcher has died. See its output.");
  for (const auto& [rank, word] : roll.words) {
    if (word.died) throw CollectiveError(death_of(membership().world_rank(rank)));
    if (!word.failure.empty()) throw CollectiveError(word.failure);
  }
}

Engine::~Engine() {
  // CUDA says only a moment later that a graph is gone.
  poll_until([this] { return callers_graphs_.sweep(); }, Clock::now() + short_wait / 10);
  shut_down(std::uncaught_exceptions() > 0);
}

c10::Stream Engine::stream() const {
  return lanes_ ? lanes_->eager().unwrap() : current_stream(device());
}

std::optional<std::string> Engine::poll() {
  callers_graphs_.sweep();
  return backend_->async_error();
}

RollCall Engine::listen() {
  return peers_ ? peers_->listen() : RollCall();
}

std::vector<std::shared_ptr<Health>> Engine::relatives() const {
  const std::scoped_lock lock(family_->mutex);
  return family_->members;
}

void Engine::say(const LastWord& word) {
  for (const auto& relative : relatives()) relative->raise(word.failure);
  if (peers_ && !said_farewell_) peers_->say(word);
}

void Engine::abort() {
  poll_until([this] { return std::ranges::all_of(relatives(), &Health::explained); },
             Clock::now() + short_wait);
  backend_->abort();
}

std::vector<std::string> Engine::exchange(const std::string& purpose, const std::string& value) {
  check();
  if (is_stock()) throw InputError(only_watches);
  try {
    return rendezvous_.gather(purpose, value);
  } catch (const CollectiveError& error) {
    // After a CollectiveError the ranks are out of step, so it ends the communicator.
    health_->raise(error.what());
    throw CollectiveError(health_->message());
  }
}

void Engine::excuse(const std::string& reason) noexcept {
  if (closed_ || health_->failing()) return;
  try {
    rendezvous_.excuse(reason);
  } catch (const std::exception&) {
    // Ignore it: the others find the store gone too.
  }
}

std::string Engine::next_split_key() {
  return fmt::format("{}split/{}/", rendezvous_.prefix(), ++splits_);
}

Work Engine::watch(c10::Stream stream, std::string label) {
  check();
  if (stream.device_type() != device().type() ||
      (device().is_cuda() && stream.device() != device())) {
    throw InputError(fmt::format("A communicator on {} cannot watch a stream on {}.",
                                 device().str(), stream.device().str()));
  }
  if (is_capturing(stream)) {
    throw CollectiveError(
        "A capturing stream cannot be watched. Watch it after the graph's launch.");
  }
  std::shared_ptr<StreamCompletion> completion = mark_end(completions_, stream, nullptr);
  watchdog_->watch({completion, label.empty() ? "a watched graph" : std::move(label)});
  return Work(std::move(completion));
}

void Engine::check() const {
  health_->check();
  if (!closed_) return;
  throw CollectiveError(is_stock() ? "The step's process group has been destroyed."
                                   : "The communicator is closed. Make a new one.");
}

void Engine::close() {
  if (closed_) return;
  if (is_stock()) throw InputError(only_watches);
  const auto graphs_are_gone = [this] { return callers_graphs_.sweep(); };
  if (!graphs_are_gone()) drain(false);  // CUDA keeps a graph until its last launch has ended
  if (!poll_until(graphs_are_gone, Clock::now() + std::min(options_.timeout, short_wait) / 2)) {
    throw CollectiveError(
        "A graph that captured this communicator still lives, and NCCL cannot shut down before it "
        "is gone. Destroy the graph, and close again.");
  }
  shut_down(std::uncaught_exceptions() > 0);
}

void Engine::drain(bool in_a_hurry) {
  const auto outstanding = [this] {
    return watchdog_->pending() + (journal_->read().standing ? 1 : 0);
  };
  // The watchdog times only what the device has reached. This limit is for all that is before it.
  const auto limit = options_.timeout + short_wait;
  for (size_t left = outstanding(); left > 0 && !health_->failing(); left = outstanding()) {
    const auto moved = [&] { return outstanding() < left || health_->failing(); };
    if (in_a_hurry ? poll_until(moved, Clock::now() + short_wait) : wait_for_peers(moved, limit))
      continue;
    health_->raise(fmt::format("Rank {} closed its communicator{} while work was outstanding.",
                               membership().own_world_rank(),
                               in_a_hurry ? ", by an exception," : ""));
  }
  if (health_->message().empty()) return;
  // Aborted work still writes to its tensors.
  poll_until([this] { return watchdog_->pending() == 0; }, Clock::now() + short_wait);
}

void Engine::shut_down(bool in_a_hurry) {
  if (closed_.exchange(true)) return;
  drain(in_a_hurry);
  {
    const std::scoped_lock lock(family_->mutex);
    std::erase(family_->members, health_);
  }
  const int64_t round = journal_->read().round;
  // Before NCCL's connections break, so that the others can tell why they did.
  said_farewell_ = !health_->failing();
  // A stock group's ranks may have shown different collectives, so their rounds prove nothing.
  if (peers_ && said_farewell_ && !is_stock()) peers_->say({round});
  journal_->close();
  journal_->hook_queue().flush();
  if (health_->failing()) backend_->abort();
  backend_->close();
  if (!said_farewell_) return;  // the watchdog has told the others
  // The store's host stays to hear of busy ranks, and may end as soon as the others have left.
  if (peers_ && !rendezvous_.hosts_store()) peers_->hang_up();
  rendezvous_.leave({round});
}

}  // namespace stepgraph
