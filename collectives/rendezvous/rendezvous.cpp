#include "stepgraph/collectives/rendezvous/rendezvous.h"

#include <cstdint>
#include <exception>
#include <future>
#include <map>
#include <string_view>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/collectives/rendezvous/epoch.h"
#include "stepgraph/collectives/rendezvous/peers.h"
#include "stepgraph/collectives/rendezvous/store.h"
#include "stepgraph/collectives/watchdog/waiting.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/host_hooks.h"

namespace stepgraph {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds store_slack(2000);  // for the store's answers, beyond any wait for ranks
constexpr milliseconds farewell(3000);     // for the other ranks to leave too
constexpr milliseconds departure_check_interval(50);

// The server stays until the process ends. If it went with a communicator, a quick peer could
// reach the old server while it makes the next one.
void host_store_once(const Membership& membership) {
  static std::mutex mutex;
  static std::map<int, Store> servers;
  const std::scoped_lock lock(mutex);
  if (servers.contains(membership.port)) return;
  servers.emplace(membership.port, Store::host(membership.host, membership.port));
}

bool is_host(const Membership& membership) {
  return membership.rank == 0 && !membership.store_is_hosted;
}

}  // namespace

// Keys, under `stepgraph/<generation>/<communicator>/`, `stepgraph/epochs/<epoch>/` or a
// sub-group's own key:
//
//   <round>/<rank>          the number of pieces and the purpose; written after the pieces
//   <round>/<rank>/<piece>  the value
//   <round>/readers         how many ranks have read the round; the last one erases it
//   <round>/excuse/<rank>   how often and why the rank failed to come, if it is an agreement
//   mail/<from>/<to>/<n>    like a round's head and pieces, for one rank alone
//   left/<rank>             the rank's last word
//   done/<rank>             it needs the store no more, so the host may end
//   lifeline/<rank>         where its Lifeline is
//   busy/<rank>             the work that it is Busy with
//   busy/signs              a count that busy ranks keep raising
class Rendezvous::Connection {
 public:
  Connection(const Membership& membership, Clock::time_point start, milliseconds timeout)
      : membership_(membership),
        timeout_(timeout),
        store_(Store::connect(membership.host, membership.port, timeout)) {
    prefix_ = membership.key;
    if (!prefix_.empty()) return;
    if (membership.generation == membership.launcher_generation) {
      prefix_ =
          fmt::format("stepgraph/epochs/{}/", agree_on_epoch(store_, membership, start, timeout));
      return;
    }
    const std::string run = fmt::format("stepgraph/{}/", membership.generation);
    const int64_t number = store_.add(fmt::format("{}joined/{}", run, membership.rank), 1);
    prefix_ = fmt::format("{}{}/", run, number);
  }

  const std::string& prefix() const { return prefix_; }

  std::vector<std::string> gather(const std::string& purpose, std::string_view value,
                                  const GiveUp& give_up) {
    round_ = std::to_string(++rounds_);
    publish(key(round_, membership_.rank), purpose, value);
    await_ranks(purpose, give_up);

    excuses_ = 0;
    std::vector<std::string> values(membership_.size);
    std::vector<std::string> used;
    for (int rank = 0; rank < membership_.size; ++rank) {
      values[rank] = collect(key(round_, rank), rank, purpose, used);
    }
    used.push_back(prefix_ + round_ + "/readers");
    if (store_.add(used.back(), 1) == membership_.size) {
      for (const std::string& name : used) store_.erase(name);
    }
    return values;
  }

  void send(int peer, const std::string& purpose, std::string_view value) {
    publish(mail_key(membership_.rank, peer), purpose, value);
  }

  std::string receive(int peer, const std::string& purpose, const GiveUp& give_up) {
    const std::string head = mail_key(peer, membership_.rank);
    await(arrival_of({head}, [&] { check_departure(peer, purpose, head, {head}); }), give_up);
    std::vector<std::string> used;
    std::string value = collect(head, peer, purpose, used);
    for (const std::string& name : used) store_.erase(name);
    return value;
  }

  void excuse(const std::string& reason) {
    const std::string name = key(fmt::format("{}/excuse", rounds_ + 1), membership_.rank);
    store_.set(name, reason.empty() ? "" : fmt::format("{} {}", ++excuses_, reason));
  }

  void announce(const std::string& place) const {
    store_.set(lifeline_key(prefix_, membership_.rank), place);
  }

  // In a hurry it does not stay for busy ranks.
  void leave(const LastWord& word, bool in_a_hurry) const {
    publish_last_word(store_, prefix_, membership_.rank, word);
    store_.add(key("done", membership_.rank), 1);
    if (!is_host(membership_)) return;
    const Clock::time_point start = Clock::now();
    const PeerWait wait;
    const auto unneeded = [&] {
      if (store_.has(keys_of_all(word.failure.empty() ? "done" : "left"))) return true;
      if ((in_a_hurry ? Clock::now() - start : wait.elapsed()) < farewell) return false;
      return !word.failure.empty() || store_.has(keys_of_all("left")) ||
             !store_.has({prefix_ + round_ + "/readers"});
    };
    if (in_a_hurry) {
      poll_until(unneeded, start + timeout_);
    } else {
      wait_for_peers(unneeded, timeout_);
    }
  }

 private:
  std::string key(std::string_view topic, int rank) const {
    return fmt::format("{}{}/{}", prefix_, topic, rank);
  }

  std::string mail_key(int from, int to) {
    return fmt::format("{}mail/{}/{}/{}", prefix_, from, to, ++letters_[{from, to}]);
  }

  std::vector<std::string> keys_of_all(std::string_view topic) const {
    std::vector<std::string> keys(membership_.size);
    for (int rank = 0; rank < membership_.size; ++rank) keys[rank] = key(topic, rank);
    return keys;
  }

  void publish(const std::string& head, const std::string& purpose, std::string_view value) const {
    size_t pieces = 0;
    for (size_t start = 0; start < value.size(); start += Store::largest_value) {
      store_.set(fmt::format("{}/{}", head, pieces++), value.substr(start, Store::largest_value));
    }
    store_.set(head, fmt::format("{} {}", pieces, purpose));
  }

  // What `rank` published under `head`. Adds its keys to `used`.
  std::string collect(const std::string& head, int rank, const std::string& purpose,
                      std::vector<std::string>& used) const {
    const std::string text = store_.get(used.emplace_back(head));
    const std::string theirs = text.substr(text.find(' ') + 1);
    if (theirs != purpose) {
      throw CollectiveError(fmt::format(
          "Rank {} is in {}, but rank {} is in {}. All ranks must call the same collectives in "
          "the same order.",
          membership_.own_world_rank(), purpose, membership_.world_rank(rank), theirs));
    }
    std::string value;
    for (size_t piece = 0, pieces = std::stoul(text); piece < pieces; ++piece) {
      value += store_.get(used.emplace_back(fmt::format("{}/{}", head, piece)));
    }
    return value;
  }

  // Whether the store has `keys`. While it has not, it runs `check` now and then.
  std::function<bool()> arrival_of(std::vector<std::string> keys,
                                   std::function<void()> check) const {
    return
        [this, keys = std::move(keys), check = std::move(check), checked = Clock::now()]() mutable {
          if (store_.has(keys)) return true;
          if (Clock::now() - checked > departure_check_interval) {
            check();
            checked = Clock::now();
          }
          return false;
        };
  }

  static void await(const std::function<bool()>& arrived, const GiveUp& give_up) {
    bool came = false;
    poll_until([&] {
      came = arrived();
      return came || give_up();
    });
    if (!came) throw CollectiveError("The wait was given up.");
  }

  void await_ranks(const std::string& purpose, const GiveUp& give_up) const {
    const std::vector<std::string> heads = keys_of_all(round_);
    const auto all_came = arrival_of(heads, [&] {
      for (int rank = 0; rank < membership_.size; ++rank)
        check_departure(rank, purpose, heads[rank], heads);
    });
    if (give_up) {
      await(all_came, give_up);
      return;
    }
    if (wait_for_peers(all_came, timeout_)) return;

    std::vector<int> missing;
    std::string stalled;
    for (int rank = 0; rank < membership_.size; ++rank) {
      if (store_.has({heads[rank]})) continue;
      missing.push_back(membership_.world_rank(rank));
      const std::string work = work_of(store_, prefix_, rank);
      if (!work.empty()) stalled += fmt::format(" Rank {} stalled while {}.", missing.back(), work);
    }
    if (missing.empty()) return;
    throw CollectiveError(fmt::format(
        "Rank {} waited {} in {}, and rank{} {} never came.{} See the output there, or raise the "
        "timeout if the work is just slow.",
        membership_.own_world_rank(), format_seconds(timeout_), purpose,
        missing.size() > 1 ? "s" : "", fmt::join(missing, ", "), stalled));
  }

  void check_departure(int rank, const std::string& purpose, const std::string& head,
                       const std::vector<std::string>& awaited) const {
    const bool left = store_.has({last_word_key(prefix_, rank)});
    const std::string excuse = key(round_ + "/excuse", rank);
    if (purpose == agreement_purpose && store_.has({excuse})) {
      // Where this rank has failed as often, the other is only late for the next attempt.
      const std::string text = store_.get(excuse);
      if (!text.empty() && std::stoll(text) > excuses_) {
        throw CollectiveError(text.substr(text.find(' ') + 1));
      }
    }
    if (!left) return;
    const LastWord word = LastWord::decode(store_.get(last_word_key(prefix_, rank)));
    const std::string& failure = word.failure;
    // One that closed may have done its part first. One that died in the wait fails it.
    if (failure.empty() && store_.has(word.died ? awaited : std::vector{head})) return;
    if (word.died) {
      throw CollectiveError(fmt::format("Rank {} is in {}. {}", membership_.own_world_rank(),
                                        purpose, death_of(membership_.world_rank(rank))));
    }
    throw CollectiveError(
        fmt::format("Rank {} is in {}, but rank {} has left. {}", membership_.own_world_rank(),
                    purpose, membership_.world_rank(rank),
                    failure.empty() ? "It closed its communicator: see its output." : failure));
  }

  Membership membership_;
  milliseconds timeout_;
  Store store_;
  std::string prefix_;
  int64_t rounds_ = 0;
  int64_t excuses_ = 0;  // since the last round
  std::string round_;
  std::map<std::pair<int, int>, int64_t> letters_;
};

Rendezvous::Rendezvous(const Membership& membership, milliseconds timeout)
    : membership_(membership), timeout_(timeout) {
  if (membership.stock_store) prefix_ = membership.key;
  if (membership.size == 1 || membership.stock_store) return;
  if (is_host(membership)) host_store_once(membership);
  const auto connection = std::make_shared<std::shared_ptr<Connection>>();
  const Clock::time_point start = Clock::now();
  run_bounded(timeout,
              [=] { *connection = std::make_shared<Connection>(membership, start, timeout); });
  connection_ = *connection;
  prefix_ = connection_->prefix();
}

bool Rendezvous::hosts_store() const {
  return is_host(membership_);
}

template <typename Method, typename... Arguments>
auto Rendezvous::connected(const GiveUp& give_up, Method method, Arguments... arguments) {
  const std::scoped_lock lock(mutex_);
  if (!connection_) throw CollectiveError("This rank has left its group. Make a new communicator.");
  auto call = std::bind_front(method, connection_, std::move(arguments)...);
  const auto task = std::make_shared<std::packaged_task<decltype(call())()>>(std::move(call));
  run_bounded(timeout_, [task] { (*task)(); }, give_up);
  return task->get_future().get();
}

std::vector<std::string> Rendezvous::gather(const std::string& purpose, std::string value,
                                            const GiveUp& give_up) {
  if (membership_.size == 1) return {std::move(value)};
  return connected(give_up, &Connection::gather, purpose, std::move(value), give_up);
}

void Rendezvous::send(int peer, const std::string& purpose, std::string value,
                      const GiveUp& give_up) {
  connected(give_up, &Connection::send, peer, purpose, std::move(value));
}

std::string Rendezvous::receive(int peer, const std::string& purpose, const GiveUp& give_up) {
  return connected(give_up, &Connection::receive, peer, purpose, give_up);
}

void Rendezvous::announce(const std::string& place) {
  connected(nullptr, &Connection::announce, place);
}

void Rendezvous::excuse(const std::string& reason) {
  if (membership_.size == 1 || membership_.stock_store || (reason.empty() && !excused_)) return;
  connected(nullptr, &Connection::excuse, reason);
  excused_ = !reason.empty();
}

void Rendezvous::leave(const LastWord& word) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!connection_) return;
  const bool in_a_hurry = !word.failure.empty() || std::uncaught_exceptions() > 0;
  try {
    run_bounded(
        is_host(membership_) ? timeout_ : milliseconds(0),
        [connection = connection_, word, in_a_hurry] { connection->leave(word, in_a_hurry); });
    connection_.reset();
  } catch (const std::exception&) {
    connection_.reset();  // the store went first, so there is nobody to tell
  }
}

void Rendezvous::run_bounded(milliseconds limit, std::function<void()> call,
                             const GiveUp& give_up) {
  HelperThread helper(std::move(call));
  const PeerWait wait;
  while (give_up ? !give_up() : wait.elapsed() < limit + store_slack) {
    if (helper.finish(departure_check_interval)) return;
    std::shared_ptr<Connection> kept = std::exchange(connection_, nullptr);
    HostHooks::check_interrupt();  // leaves the connection to the thread that is still waiting
    connection_ = std::move(kept);
  }
  if (helper.finish(4 * departure_check_interval)) return;
  connection_.reset();  // the stuck thread keeps it
  throw CollectiveError(
      fmt::format("The store at {}:{} gave rank {} no answer within {}. Rank 0 or the launcher, "
                  "whichever hosts it, has stalled or cannot be reached.",
                  membership_.host, membership_.port, membership_.rank, format_seconds(limit)));
}

}  // namespace stepgraph
