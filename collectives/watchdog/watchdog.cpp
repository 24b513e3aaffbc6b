#include "stepgraph/collectives/watchdog/watchdog.h"

#include <algorithm>
#include <exception>
#include <utility>

#include <fmt/format.h>

#include "stepgraph/collectives/watchdog/waiting.h"

namespace stepgraph {
namespace {

constexpr std::chrono::milliseconds tick(10);
// A longer gap between ticks means that the process was suspended, which is no peer's fault.
constexpr Clock::duration longest_tick = 10 * tick;
constexpr std::chrono::seconds roll_call_limit(1);
// A rank may end right after its part of a collective, which the others then still finish.
constexpr std::chrono::seconds wait_for_the_dead(1);
// Outside its collectives a step waits for no peer, and may only stand behind other work.
constexpr int step_patience = 10;

}  // namespace

Watchdog::Watchdog(Membership membership, std::chrono::milliseconds timeout, Health& health,
                   Journal& journal, Surroundings& surroundings)
    : membership_(std::move(membership)),
      timeout_(timeout),
      health_(health),
      journal_(journal),
      surroundings_(surroundings),
      poller_([this] { run_poller(); }),
      timer_([this] { run_timer(); }) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  stop_requested_.notify_all();
  poller_.join();
  timer_.join();
}

void Watchdog::watch(Item item) {
  // Wakes nobody: that would cost a replay a system call.
  const std::scoped_lock lock(mutex_);
  items_.push_back(std::move(item));
}

size_t Watchdog::pending() const {
  const std::scoped_lock lock(mutex_);
  return items_.size();
}

bool Watchdog::sleep_for_a_tick() {
  std::unique_lock lock(mutex_);
  return !stop_requested_.wait_for(lock, tick, [this] { return stopping_; });
}

Watchdog::Oldest Watchdog::oldest() const {
  const std::scoped_lock lock(mutex_);
  if (items_.empty()) return {retired_};
  const Item& item = items_.front();
  return {retired_, item.step > 0 ? fmt::format("step {}", item.step) : item.label, item.step > 0};
}

bool Watchdog::retire_oldest() {
  std::unique_lock lock(mutex_);
  if (items_.empty()) return false;
  Item& item = items_.front();  // a deque's push_back leaves it in place
  lock.unlock();
  try {
    if (!item.marker->reached()) return false;
  } catch (const std::exception& error) {
    health_.raise(error.what());
  }
  lock.lock();
  const Item retired = std::move(item);
  items_.pop_front();
  ++retired_;
  lock.unlock();  // before `retired` frees what it kept
  return true;
}

void Watchdog::run_poller() {
  while (sleep_for_a_tick()) {
    while (retire_oldest()) {
    }
    // A peer that has simply ended breaks the connections too, which matters only inside work.
    const std::optional<Journal::Entry> standing = journal_.read().standing;
    const std::optional<std::string> error = surroundings_.poll();
    if (!error || !standing) continue;
    const std::optional<Journal::Entry> still = journal_.read().standing;
    if (still && still->sequence == standing->sequence) health_.raise(*error);
  }
}

std::optional<int> Watchdog::heed_peers(const Journal::Position& position) {
  const RollCall roll = surroundings_.listen();
  // Without the store, no rank could warn the others before it aborts.
  // A stock job goes on when the first rank has ended, as it does in torch.
  if (roll.store_is_gone && !roll.words.contains(0) && !membership_.stock_store)
    health_.raise("The ranks have lost touch.");
  const Site* site = position.standing ? position.standing->site.get() : nullptr;
  std::optional<int> dead;
  for (const auto& [rank, word] : roll.words) {
    if (!word.failure.empty()) {
      health_.raise(word.failure);
    } else if (site == nullptr) {
      continue;
    } else if (word.died) {
      if (!site->on_host && (site->whole_group || std::ranges::count(site->peers, rank) > 0))
        dead = rank;
    } else if (site->whole_group && word.round < position.standing->round) {
      health_.raise(fmt::format("Rank {} has left.", membership_.world_rank(rank)));
    }
  }
  return dead;
}

// Any progress restarts the clock, so a deep queue is no timeout. So does a busy peer.
void Watchdog::run_timer() {
  Clock::time_point last = Clock::now();
  Clock::duration age{};
  Clock::duration since_death{};
  std::pair<uint64_t, uint64_t> progress;
  std::optional<PeerWait> wait;
  while (!health_.failing() && sleep_for_a_tick()) {
    const Clock::time_point now = Clock::now();
    const Clock::duration passed = std::min(now - std::exchange(last, now), longest_tick);
    const Journal::Position position = journal_.read();
    const auto [retired, replay, is_step] = oldest();
    const std::optional<int> dead = heed_peers(position);
    const std::pair now_at(position.marks, retired);
    if (std::exchange(progress, now_at) != now_at || (!position.standing && replay.empty())) {
      age = since_death = {};
      wait.reset();
      continue;
    }
    if (!wait) wait.emplace();
    age = std::min(age + passed, wait->elapsed());
    if (dead) since_death += passed;
    if (dead && since_death > wait_for_the_dead)
      health_.raise(death_of(membership_.world_rank(*dead)));
    const std::optional<std::chrono::milliseconds> stock = surroundings_.stock_timeout();
    const auto limit = position.standing ? stock.value_or(position.standing->site->timeout)
                                         : stock.value_or(timeout_) * (is_step ? step_patience : 1);
    if (age <= limit) continue;
    health_.raise(fmt::format("Rank {} waited {} for {}.", membership_.own_world_rank(),
                              format_seconds(limit),
                              position.standing ? position.standing->site->operation : replay));
  }
  wait.reset();
  if (health_.failing()) give_up();
  while (sleep_for_a_tick()) journal_.read();  // the queued work still leaves marks
}

void Watchdog::give_up() {
  journal_.disable_updates();
  const Journal::Position position = journal_.read();
  surroundings_.say({position.round, position.standing ? position.standing->site->description : "",
                     health_.cause()});
  RollCall roll;
  const auto all_answered = [&] {
    journal_.read();
    roll = surroundings_.listen();
    return membership_.size == 1 || std::ssize(roll.words) == membership_.size;
  };
  poll_until(all_answered, Clock::now() + roll_call_limit);
  std::this_thread::sleep_for(2 * tick);  // lets the poller drop the steps that have ended

  const std::vector<Journal::Entry> recent = journal_.recent();
  const auto standing = std::ranges::find(recent, false, &Journal::Entry::ended);
  const bool eager = standing != recent.end() && !standing->site->captured;
  health_.explain(diagnose(membership_, eager ? standing->site->step : oldest().replay,
                           health_.cause(), recent, roll));
  surroundings_.abort();
}

}  // namespace stepgraph
