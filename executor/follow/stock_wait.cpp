// Gloo knows only which of its connections is silent, and in a ring that is seldom the late rank's.
// So a rank that has waited for a while says so in the store, and one that fails looks
// there for those that have not. Nothing passes through the store while all ranks keep up.
#include "stepgraph/executor/follow/stock_wait.h"

#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "stepgraph/collectives/engine/graph_holds.h"
#include "stepgraph/collectives/watchdog/diagnosis.h"
#include "stepgraph/collectives/watchdog/waiting.h"
#include "stepgraph/support/environment.h"
#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

constexpr std::chrono::milliseconds silent_wait{500};
constexpr std::chrono::milliseconds time_for_answers{1000};
constexpr std::chrono::milliseconds time_for_store{500};

std::string key_of(const StockWork::Place& place, int rank) {
  return fmt::format("stepgraph/standing/{}/{}", Environment::read().restart_count,
                     place.world_ranks.empty() ? rank : place.world_ranks[rank]);
}

// The store's host may be the rank that has stopped.
bool reaches_store(std::function<void()> call, std::chrono::milliseconds limit) {
  try {
    return HelperThread(std::move(call)).finish(limit);
  } catch (const std::exception&) {
    return false;
  }
}

// `standing` is empty once the wait has ended. The word has the group in place of a failure.
bool announce(const StockWork& work, const std::string& standing) {
  const StockWork::Place place = work.place();
  return reaches_store(
      [store = work.store(), key = key_of(place, place.rank),
       word = LastWord{place.round, standing, "in " + place.group}.encode()] {
        store->set(key, word);
      },
      time_for_store);
}

RollCall call_the_roll(const StockWork& work) {
  const auto roll = std::make_shared<RollCall>();
  const auto listen = [roll, store = work.store(), place = work.place()] {
    const auto have_all_come = [&] {
      int come = 0;
      for (int rank = 0; rank < place.size; ++rank) {
        if (!store->check({key_of(place, rank)})) continue;
        LastWord word = LastWord::decode(store->get_to_str(key_of(place, rank)));
        if (word.failure != "in " + place.group) word.round = -1;
        if (word.round >= place.round) ++come;
        if (word.round >= place.round || !word.standing.empty()) roll->words[rank] = word;
      }
      return come == place.size;
    };
    poll_until(have_all_come, Clock::now() + time_for_answers);
  };
  if (reaches_store(listen, time_for_answers + time_for_store)) return *roll;
  return {.store_answers = false};
}

std::string diagnosis_of(const StockWork& work, const StockCollective& collective,
                         const std::string& cause) {
  const StockWork::Place place = work.place();
  const RollCall roll =
      announce(work, collective.str()) ? call_the_roll(work) : RollCall{.store_answers = false};
  const StepScope* step = StepScope::current();
  const auto site = std::make_shared<Site>(Site{.description = collective.str(),
                                                .peers = collective.peers(),
                                                .whole_group = !collective.has_messages(),
                                                .captured = step != nullptr});
  return diagnose({.rank = place.rank,
                   .size = place.size,
                   .store_is_hosted = true,
                   .world_ranks = place.world_ranks},
                  step != nullptr ? fmt::format("step {}", step->number()) : "",
                  fmt::format("Gloo says \"{}\".", cause),
                  {{.site = site, .sequence = place.round, .round = place.round}}, roll);
}

}  // namespace

void run_and_wait(const StockCollective& collective) {
  const StockWork work = collective.issue();
  if (!work.is_on_gloo()) return work.wait();
  // Gloo gives up on a message after any wait that has a limit.
  const bool is_late = !collective.has_messages() && !work.ends_within(silent_wait);
  if (is_late) announce(work, collective.str());
  try {
    work.wait();
    if (is_late) announce(work, "");
  } catch (const c10::Error&) {
    throw;  // about the arguments
  } catch (const std::exception& error) {
    throw CollectiveError(diagnosis_of(work, collective, error.what()));
  }
}

}  // namespace stepgraph
