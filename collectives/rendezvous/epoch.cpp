// A launcher's store outlives restarts, and no count that a rank has by itself tells them apart:
// torchrun's agents each keep their own, and a rank may die before it joins. So each rank draws a
// number that is new to the store, and believes only what is addressed to that number. The keys are
// under `stepgraph/epochs/`.
//
//   Key                      Written by   Holds
//   numbers                  all          the last number drawn; rank 0's becomes the epoch
//   asks/<rank>              that rank    its number, which may be a dead rank's
//   offers/<number>          rank 0       the epoch; a newer rank 0 replaces it
//   <epoch>/accepts/<rank>   that rank    nothing: it has seen the offer, so it is alive
//   <epoch>/agreed           rank 0       nothing: all have accepted
//   ended                    launch_ranks which rank ended first, and how
#include "stepgraph/collectives/rendezvous/epoch.h"

#include <numeric>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/collectives/rendezvous/process.h"
#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

constexpr const char* ended_key = "stepgraph/epochs/ended";

std::string ask_key(int rank) {
  return fmt::format("stepgraph/epochs/asks/{}", rank);
}

std::string offer_key(int64_t number) {
  return fmt::format("stepgraph/epochs/offers/{}", number);
}

std::string accept_key(int64_t epoch, int rank) {
  return fmt::format("stepgraph/epochs/{}/accepts/{}", epoch, rank);
}

std::string agreed_key(int64_t epoch) {
  return fmt::format("stepgraph/epochs/{}/agreed", epoch);
}

// 0 if there is none yet, for which `get` would wait.
int64_t number_at(const Store& store, const std::string& key) {
  return store.add(key, 0);
}

// A rank may end after the meeting and before this one has seen that it is over.
bool await(const Store& store, const std::function<bool()>& met, Clock::time_point deadline) {
  const auto met_or_throw = [&] {
    const bool one_ended = store.has({ended_key});
    if (met()) return true;
    if (one_ended) throw CollectiveError(store.get(ended_key));
    return false;
  };
  return wait_for_peers(met_or_throw,
                        std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()));
}

struct Meeting {
  int64_t epoch = 0;
  std::vector<int> missing;  // none if all have agreed
};

std::vector<int> ranks_after_first(int size) {
  std::vector<int> ranks(size - 1);
  std::iota(ranks.begin(), ranks.end(), 1);
  return ranks;
}

void drop_accepted(const Store& store, Meeting& meeting) {
  std::erase_if(meeting.missing,
                [&](int rank) { return store.has({accept_key(meeting.epoch, rank)}); });
}

Meeting lead(const Store& store, int size, int64_t epoch, Clock::time_point deadline) {
  Meeting meeting{epoch, ranks_after_first(size)};
  std::vector<int64_t> offered(size);
  const auto all_accepted = [&] {
    for (const int rank : meeting.missing) {
      const int64_t number = number_at(store, ask_key(rank));
      if (number == 0 || number == offered[rank]) continue;
      store.set(offer_key(number), std::to_string(epoch));
      offered[rank] = number;
    }
    drop_accepted(store, meeting);
    return meeting.missing.empty();
  };
  if (!await(store, all_accepted, deadline)) return meeting;
  for (int rank = 1; rank < size; ++rank) store.erase(ask_key(rank));
  store.set(agreed_key(epoch), "");
  return meeting;
}

Meeting follow(const Store& store, const Membership& membership, int64_t number,
               Clock::time_point deadline) {
  store.set(ask_key(membership.rank), std::to_string(number));
  Meeting meeting;
  const auto agreed = [&] {
    const int64_t offer = number_at(store, offer_key(number));
    if (offer != meeting.epoch) store.set(accept_key(offer, membership.rank), "");
    meeting.epoch = offer;
    return offer != 0 && store.has({agreed_key(offer)});
  };
  if (await(store, agreed, deadline)) {
    store.erase(offer_key(number));
    store.erase(accept_key(meeting.epoch, membership.rank));
    return meeting;
  }
  if (meeting.epoch != 0) {
    meeting.missing = ranks_after_first(membership.size);
    drop_accepted(store, meeting);
  }
  if (meeting.missing.empty()) meeting.missing = {0};
  return meeting;
}

}  // namespace

int64_t agree_on_epoch(const Store& store, const Membership& membership, Clock::time_point start,
                       std::chrono::milliseconds timeout) {
  const int64_t number = store.add("stepgraph/epochs/numbers", 1);
  const auto [epoch, missing] = membership.rank == 0
                                    ? lead(store, membership.size, number, start + timeout)
                                    : follow(store, membership, number, start + timeout);
  if (missing.empty()) return epoch;
  throw CollectiveError(fmt::format(
      "Rank {} waited {} in set-up, and rank{} {} never came. See the output there, or raise the "
      "timeout if the start is just slow.",
      membership.rank, format_seconds(timeout), missing.size() > 1 ? "s" : "",
      fmt::join(missing, ", ")));
}

void report_ended_rank(const Store& store, int rank, int exit_code) {
  if (store.has({ended_key})) return;
  const int signal = exit_code - Process::signal_base;
  store.set(ended_key,
            fmt::format("Rank {} has {} {} while the others were in set-up. See its output.", rank,
                        signal > 0 ? "died of signal" : "ended with exit code",
                        signal > 0 ? signal : exit_code));
}

}  // namespace stepgraph
