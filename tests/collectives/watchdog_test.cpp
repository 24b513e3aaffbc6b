// The watchdog, the journal and the hooks, with no GPU and no peers. They are also built with
// ThreadSanitizer, as stepgraph_races.
#include "stepgraph/collectives/watchdog/watchdog.h"

#include <atomic>
#include <future>
#include <thread>
#include <utility>

#include "stepgraph/collectives/watchdog/waiting.h"
#include "stepgraph/support/error.h"
#include "stepgraph/tests/support/testing.h"

namespace stepgraph {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;

bool soon(const std::function<bool()>& holds) {
  return poll_until(holds, Clock::now() + 20s);
}

class FakeMarker : public Marker {
 public:
  explicit FakeMarker(std::function<bool()> reached) : reached_(std::move(reached)) {}
  bool reached() const override { return reached_(); }

 private:
  std::function<bool()> reached_;
};

// Rank 0 of 3.
class WatchdogTest : public testing::Test, public Surroundings {
 protected:
  std::optional<std::string> poll() override {
    return broken ? std::optional("The connection broke.") : std::nullopt;
  }
  RollCall listen() override {
    const std::scoped_lock lock(mutex);
    return roll;
  }
  void say(const LastWord& word) override {
    EXPECT_TRUE(updates_are_disabled());
    hear(0, word);
  }
  void abort() override {
    EXPECT_TRUE(updates_are_disabled() && health->explained());
    ++aborts;
  }

  void SetUp() override { watchdog.emplace(Membership{.size = 3}, 400ms, *health, journal, *this); }
  void TearDown() override { watchdog.reset(); }

  bool updates_are_disabled() const { return std::atomic_ref(*abort_flag).load() != 0; }
  void hear(int rank, const LastWord& word) {
    const std::scoped_lock lock(mutex);
    roll.words[rank] = word;
  }
  void watch(int64_t step, std::function<bool()> reached, std::shared_ptr<void> kept = nullptr) {
    watchdog->watch({std::make_shared<FakeMarker>(std::move(reached)), "", step, std::move(kept)});
  }
  std::shared_ptr<Site> site(bool captured, std::chrono::milliseconds timeout = 400ms) {
    return journal.add({.operation = "all_reduce",
                        .description = "all_reduce of 4",
                        .timeout = timeout,
                        .captured = captured});
  }
  void run(const Site& site) {
    journal.mark(site.start_tag());
    journal.mark(site.end_tag());
  }
  std::string failure() {
    EXPECT_TRUE(soon([this] { return aborts == 1; }));
    return health->message();
  }

  std::shared_ptr<device::MarkRing> ring = std::make_shared<device::MarkRing>();
  std::shared_ptr<Health> health = std::make_shared<Health>();
  std::shared_ptr<int> abort_flag = std::make_shared<int>();
  Journal journal{ring, abort_flag, health, false};
  std::mutex mutex;
  RollCall roll;
  std::atomic<bool> broken = false;
  std::atomic<bool> flag = false;
  std::atomic<int> aborts = 0;
  std::optional<Watchdog> watchdog;
};

TEST_F(WatchdogTest, NamesTheStepTheCollectiveAndWhoNeverArrived) {
  const auto captured = site(true);
  run(*captured);
  journal.mark(captured->start_tag());
  watch(4, [] { return true; });
  watch(5, [] { return false; });
  ASSERT_TRUE(soon([this] { return health->failing(); }));
  hear(1, {2, "all_reduce of 4", "Rank 0 waited."});
  EXPECT_THAT(failure(), AllOf(HasSubstr("in step 5, in collective 2, all_reduce of 4"),
                               HasSubstr("Rank 2 never arrived (no answer"), HasSubstr("1  ended"),
                               HasSubstr("2  unfinished")));
}

TEST_F(WatchdogTest, ADeepQueueAndAPausingHostAreNoTimeout) {
  std::this_thread::sleep_for(500ms);
  const Clock::time_point start = Clock::now();
  for (int i = 1; i <= 20; ++i) watch(i, [=] { return Clock::now() > start + 600ms + i * 40ms; });
  EXPECT_TRUE(soon([this] { return watchdog->pending() == 0; }));
  EXPECT_FALSE(health->failing());
}

TEST_F(WatchdogTest, ACollectiveHasItsOwnTimeout) {
  const auto patient = site(false, 60s);
  journal.mark(patient->start_tag());
  std::this_thread::sleep_for(600ms);
  journal.mark(patient->end_tag());
  EXPECT_FALSE(health->failing());
  journal.mark(site(false, 50ms)->start_tag());
  EXPECT_THAT(failure(), HasSubstr("waited 0.05 s for all_reduce"));
}

TEST_F(WatchdogTest, TimesOutEvenIfTheQueryAndAHookBlock) {
  journal.add_hook([this](const Report&) { soon([this] { return flag.load(); }); });
  run(*site(false));
  const auto blocks = [this] { return soon([this] { return flag.load(); }); };
  watchdog->watch({std::make_shared<FakeMarker>(blocks), "my graph"});
  EXPECT_THAT(failure(), HasSubstr("waited 0.4 s for my graph"));
  flag = true;
  journal.hook_queue().flush();
}

TEST_F(WatchdogTest, ABrokenConnectionMattersOnlyInsideACollective) {
  broken = true;
  std::this_thread::sleep_for(100ms);
  EXPECT_FALSE(health->failing());
  journal.mark(site(false, 60s)->start_tag());
  EXPECT_THAT(failure(), HasSubstr("The connection broke."));
}

TEST_F(WatchdogTest, TheClockRunsOnlyOnceNoPeerIsBusy) {
  journal.mark(site(true)->start_tag());
  for (int sign = 0; sign < 100; ++sign) {
    note_busy_peer();
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_FALSE(health->failing());
  EXPECT_THAT(failure(), HasSubstr("waited 0.4 s for all_reduce"));
}

TEST_F(WatchdogTest, ADeadPeerMattersOnlyInsideACollective) {
  hear(2, {.died = true});
  std::this_thread::sleep_for(1200ms);
  EXPECT_FALSE(health->failing());
  journal.mark(site(true, 600s)->start_tag());
  EXPECT_THAT(failure(), HasSubstr("Rank 2 has died"));
}

TEST_F(WatchdogTest, GivesUpWhenAPeerHas) {
  hear(2, {.failure = "Rank 2 waited."});
  EXPECT_THAT(failure(), HasSubstr("Rank 2 waited."));
  EXPECT_THROW(health->check(), CollectiveError);
}

TEST_F(WatchdogTest, GivesUpWhenTheStoreIsGone) {
  {
    const std::scoped_lock lock(mutex);
    roll = {.store_answers = false, .store_is_gone = true};
  }
  EXPECT_THAT(failure(), HasSubstr("is gone"));
}

TEST_F(WatchdogTest, KeepsThingsAliveUntilTheWorkEnds) {
  auto kept = std::make_shared<int>();
  const std::weak_ptr<int> weak = kept;
  watch(1, [this] { return flag.load(); }, std::move(kept));
  std::this_thread::sleep_for(50ms);
  EXPECT_FALSE(weak.expired());
  flag = true;
  EXPECT_TRUE(soon([&] { return weak.expired(); }));
}

TEST_F(WatchdogTest, EachCollectiveReachesAHookOnceWhileThreadsRaceWithAFailure) {
  constexpr int each = 2000;
  std::vector<int64_t> sequences;
  journal.add_hook([&](const Report& report) { sequences.push_back(report.sequence); });
  const auto issue = [&] {
    for (int i = 1; i <= each; ++i) {
      run(*site(false));
      watch(i, [] { return true; });
      journal.set_timing(i % 2 == 0);
      if (i == each / 2) health->raise("The first cause.");
    }
  };
  {
    const std::jthread one(issue);
    const std::jthread other(issue);
  }
  health->raise("A later cause.");
  EXPECT_THAT(failure(), HasSubstr("The first cause."));
  journal.close();
  journal.hook_queue().flush();
  std::ranges::sort(sequences);
  ASSERT_EQ(sequences.size(), 2 * each);
  EXPECT_EQ(std::ranges::adjacent_find(sequences), sequences.end());
}

TEST(HookQueue, RunsAHookOnlyAfterEarlierWorkAndOutlivesItsOwner) {
  std::atomic<bool> ready = false;
  std::vector<int> order;
  std::promise<void> last;
  {
    const HookQueue queue;
    queue.post(2, [&] { return ready.load(); }, [&] { order.push_back(2); });
    queue.post(3, nullptr, [&] { last.set_value(); });
    queue.post(1, [&] { return ready.load(); }, [&] { order.push_back(1); });
  }
  std::this_thread::sleep_for(20ms);
  ready = true;
  last.get_future().wait();
  EXPECT_THAT(order, testing::UnorderedElementsAre(1, 2));
}

}  // namespace
}  // namespace stepgraph
