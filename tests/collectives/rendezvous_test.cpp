#include "stepgraph/collectives/rendezvous/rendezvous.h"

#include <csignal>
#include <future>
#include <thread>

#include <unistd.h>

#include "stepgraph/collectives/rendezvous/sockets.h"
#include "stepgraph/collectives/rendezvous/store.h"
#include "stepgraph/support/error.h"
#include "stepgraph/tests/support/ranks.h"

namespace stepgraph {
namespace {

using namespace std::chrono_literals;
using test::throws;
using testing::ElementsAre;

void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::future<void>> threads(count);
  for (int i = 0; i < count; ++i) threads[i] = std::async(std::launch::async, body, i);
  for (std::future<void>& thread : threads) thread.get();
}

int unused_port() {
  const Listener listener = listen_on_loopback("127.0.0.1", 0);
  close(listener.socket);
  return listener.port;
}

class RendezvousTest : public testing::Test {
 protected:
  Membership member(int rank, int size, int generation = 0) const {
    return {.rank = rank,
            .size = size,
            .port = store.port(),
            .store_is_hosted = true,
            .generation = generation};
  }

  Membership launched(int rank, int size) const {
    Membership membership = member(rank, size, /*generation=*/rank);
    membership.launcher_generation = rank;
    return membership;
  }

  Store store = Store::host("127.0.0.1", 0);
};

TEST_F(RendezvousTest, GathersValuesOfAnyLengthAndErasesTheirKeys) {
  const std::string large = std::string(size_t{9} << 20, 'x') + '\0' + "end";
  on_threads(3, [&](int rank) {
    Rendezvous rendezvous(member(rank, 3), 30s);
    const std::vector<std::string> values{"a", "", large};
    EXPECT_TRUE(rendezvous.gather("first", values[rank]) == values);
    EXPECT_THAT(rendezvous.gather("second", std::to_string(rank)), ElementsAre("0", "1", "2"));
  });
  EXPECT_EQ(store.key_count(), 3);  // each rank's count of communicators
}

TEST_F(RendezvousTest, NamesTheRanksThatNeverCame) {
  Rendezvous rendezvous(member(1, 3), 200ms);
  EXPECT_THAT([&] { rendezvous.gather("set-up", ""); },
              throws<CollectiveError>("0.2 s in set-up", "ranks 0, 2 never came"));
}

TEST_F(RendezvousTest, NamesTheRanksThatNeverJoined) {
  on_threads(2, [&](int rank) {
    EXPECT_THAT([&] { Rendezvous(launched(rank, 4), 1s); },
                throws<CollectiveError>("1 s in set-up", "ranks 2, 3 never came"));
  });
}

TEST_F(RendezvousTest, RanksMeetWhateverDeadOnesLeftInTheStore) {
  for (const int alone : {0, 1, 1, 0}) {
    EXPECT_THAT([&] { Rendezvous(launched(alone, 2), 50ms); },
                throws<CollectiveError>(alone == 0 ? "rank 1 never came" : "rank 0 never came"));
    for (const int late : {0, 1}) {
      on_threads(2, [&](int rank) {
        if (rank == late) std::this_thread::sleep_for(20ms);
        EXPECT_THAT(Rendezvous(launched(rank, 2), 5s).gather("exchange", std::to_string(rank)),
                    ElementsAre("0", "1"));
      });
    }
  }
}

TEST_F(RendezvousTest, NamesADisagreement) {
  on_threads(2, [&](int rank) {
    Rendezvous rendezvous(member(rank, 2), 30s);
    EXPECT_THAT([&] { rendezvous.gather(rank == 0 ? "barrier" : "exchange", ""); },
                throws<CollectiveError>("is in barrier", "is in exchange"));
  });
}

TEST_F(RendezvousTest, ARankThatLeftFailsTheOthersAtOnceButNotTheNextGeneration) {
  Rendezvous(member(1, 2), 30s).leave({.failure = "Its disk is full."});
  EXPECT_THAT([&] { Rendezvous(member(0, 2), 30s).gather("exchange", ""); },
              throws<CollectiveError>("rank 1 has left", "disk is full"));
  Rendezvous(member(1, 2), 30s).leave({.failure = "It is one communicator ahead."});
  on_threads(2, [&](int rank) {
    EXPECT_THAT(Rendezvous(member(rank, 2, 1), 30s).gather("exchange", "x"), ElementsAre("x", "x"));
  });
}

TEST_F(RendezvousTest, ALoopbackStoreListensOnThatAddressAlone) {
  EXPECT_TRUE(accepts_connections("127.0.0.1", store.port()));
  // Binding fails if the store has taken the port on every address.
  EXPECT_NO_THROW(close(listen_on_loopback("127.0.0.2", store.port()).socket));
  EXPECT_THAT([&] { Store::host("127.0.0.1", store.port()); },
              throws<CollectiveError>("cannot listen", "MASTER_PORT"));
}

TEST(Rendezvous, SaysSoIfNoStoreComes) {
  EXPECT_THAT([] { Rendezvous({.rank = 1, .size = 2, .port = unused_port()}, 100ms); },
              throws<CollectiveError>("rank 0 or the launcher never came"));
}

TEST(Rendezvous, RankZeroHostsSeveralInTurnAndItsSuspensionIsNoHang) {
  test::run_on_ranks(2, [] {
    const Membership launched = Membership::from_environment();
    Rendezvous outer(launched, 60s);
    const Membership own{.rank = launched.rank,
                         .size = 2,
                         .port = std::stoi(outer.gather("port", std::to_string(unused_port()))[0])};
    pid_t host = 0;
    for (int turn = 0; turn < 3; ++turn) {
      Rendezvous rendezvous(own, 30s);
      host = std::stoi(rendezvous.gather("pid", std::to_string(getpid()))[0]);
      rendezvous.leave({});
    }
    if (own.rank == 1) {
      Rendezvous rendezvous(own, 200ms);
      kill(host, SIGSTOP);
      std::this_thread::sleep_for(200ms);
      EXPECT_THAT([&] { rendezvous.gather("exchange", ""); }, throws<CollectiveError>("no answer"));
      kill(host, SIGCONT);
      std::this_thread::sleep_for(200ms);
    }
    outer.gather("end", "");
  });
}

}  // namespace
}  // namespace stepgraph
