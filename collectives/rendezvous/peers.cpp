#include "stepgraph/collectives/rendezvous/peers.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "stepgraph/collectives/common/busy.h"
#include "stepgraph/collectives/rendezvous/lifeline.h"
#include "stepgraph/collectives/rendezvous/store.h"
#include "stepgraph/collectives/watchdog/waiting.h"
#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

constexpr std::chrono::milliseconds interval(50);
constexpr std::chrono::milliseconds longest_silence(800);
constexpr std::chrono::seconds connect_limit(60);

std::string count_key(const std::string& prefix) {
  return prefix + "left/count";
}

std::string work_key(const std::string& prefix, int rank) {
  return fmt::format("{}busy/{}", prefix, rank);
}

// What the line's thread does in the store.
class Contact {
 public:
  Contact(const Membership& membership, std::string prefix)
      : rank_(membership.rank),
        size_(membership.size),
        prefix_(std::move(prefix)),
        store_(membership.stock_store
                   ? Store::clone(*membership.stock_store)
                   : Store::connect(membership.host, membership.port, connect_limit)),
        earlier_words_(size_) {
    for (int rank = 0; membership.stock_store && rank < size_; ++rank)
      earlier_words_[rank] = word_of(rank);
  }

  const RollCall& roll() const { return roll_; }

  void say(const LastWord& word) const { publish_last_word(store_, prefix_, rank_, word); }

  // Busy ranks keep raising one count, which stands still once they are done, stopped or dead.
  void trade_signs() {
    const std::string work = Busy::current();
    if (std::exchange(work_, work) != work) store_.set(work_key(prefix_, rank_), work);
    const int own = !work.empty() && !PeerWait::any() ? 1 : 0;
    const int64_t before = std::exchange(signs_, store_.add(prefix_ + "busy/signs", own));
    if (signs_ > before + own) note_busy_peer();
  }

  // The next that has come, has not left, and can be reached.
  void watch_next_rank() {
    for (int step = 1; step < size_; ++step) {
      const int rank = (rank_ + step) % size_;
      if (roll_.words.contains(rank) || out_of_reach_.contains(rank)) continue;
      if (rank != watched_) {
        if (!store_.has({lifeline_key(prefix_, rank)})) continue;
        watch_.emplace(store_.get(lifeline_key(prefix_, rank)));
        watched_ = rank;
      }
      const LifelineWatch::State state = watch_->poll();
      if (state == LifelineWatch::State::out_of_reach) out_of_reach_.insert(rank);
      if (state == LifelineWatch::State::gone && !store_.has({last_word_key(prefix_, rank)}))
        publish_last_word(store_, prefix_, rank, {.died = true});
      return;
    }
  }

  // Returns whether there are new ones.
  bool read_words() {
    const int64_t before = std::exchange(words_, store_.add(count_key(prefix_), 0));
    if (words_ == before) return false;
    for (int rank = 0; rank < size_; ++rank) {
      if (roll_.words.contains(rank)) continue;
      if (const std::string word = word_of(rank); word != earlier_words_[rank])
        roll_.words[rank] = LastWord::decode(word);
      roll_.busy[rank] = signs_ > 0 ? work_of(store_, prefix_, rank) : "";
    }
    std::erase_if(roll_.busy, [](const auto& entry) { return entry.second.empty(); });
    return true;
  }

 private:
  std::string word_of(int rank) const {
    const std::string key = last_word_key(prefix_, rank);
    return store_.has({key}) ? store_.get(key) : std::string();
  }

  int rank_;
  int size_;
  std::string prefix_;
  Store store_;
  // A stock group's ranks agree on no new keys, so they may find those of a job that has failed.
  std::vector<std::string> earlier_words_;
  RollCall roll_;
  int64_t words_ = 0;
  int64_t signs_ = 0;
  std::string work_;
  int watched_ = -1;
  std::optional<LifelineWatch> watch_;
  std::set<int> out_of_reach_;
};

}  // namespace

std::string last_word_key(const std::string& prefix, int rank) {
  return fmt::format("{}left/{}", prefix, rank);
}

void publish_last_word(const Store& store, const std::string& prefix, int rank,
                       const LastWord& word) {
  store.set(last_word_key(prefix, rank), word.encode());
  store.add(count_key(prefix), 1);
}

std::string lifeline_key(const std::string& prefix, int rank) {
  return fmt::format("{}lifeline/{}", prefix, rank);
}

std::string work_of(const Store& store, const std::string& prefix, int rank) {
  const std::string key = work_key(prefix, rank);
  return store.has({key}) ? store.get(key) : std::string();
}

struct Peers::Line {
  void run(const Membership& membership, const std::string& prefix) {
    Contact contact(membership, prefix);
    std::unique_lock lock(mutex);
    while (!stopping) {
      const std::optional<LastWord> word = std::exchange(to_say, std::nullopt);
      lock.unlock();
      if (word) contact.say(*word);
      contact.trade_signs();
      if (!membership.stock_store) contact.watch_next_rank();
      const bool news = contact.read_words();
      lock.lock();
      if (news) roll = contact.roll();
      answered = Clock::now();
      changed.wait_for(lock, interval, [this] { return stopping || to_say; });
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  bool stopping = false;
  std::atomic<bool> broken = false;
  std::optional<LastWord> to_say;
  RollCall roll;
  Clock::time_point answered = Clock::now();
};

Peers::Peers(const Membership& membership, std::string prefix)
    : line_(std::make_shared<Line>()),
      thread_([line = line_, membership, prefix = std::move(prefix)] {
        try {
          line->run(membership, prefix);
        } catch (const Error&) {
          line->broken = true;
        }
      }) {}

Peers::~Peers() {
  hang_up();
}

void Peers::hang_up() {
  {
    const std::scoped_lock lock(line_->mutex);
    line_->stopping = true;
  }
  line_->changed.notify_all();
  thread_.finish(4 * interval);
}

RollCall Peers::listen() const {
  const std::scoped_lock lock(line_->mutex);
  RollCall roll = line_->roll;
  roll.store_is_gone = line_->broken;
  roll.store_answers = !roll.store_is_gone && Clock::now() - line_->answered < longest_silence;
  return roll;
}

void Peers::say(const LastWord& word) {
  const std::scoped_lock lock(line_->mutex);
  line_->to_say = word;
  line_->changed.notify_all();
}

}  // namespace stepgraph
