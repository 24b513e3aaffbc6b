#include "stepgraph/collectives/watchdog/diagnosis.h"

#include <algorithm>
#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace stepgraph {
namespace {

// Why `rank` is not in the collective, or nothing if it is.
std::string absence_of(int rank, const Journal::Entry& standing, const RollCall& roll) {
  const Site& site = *standing.site;
  const bool is_peer = std::ranges::count(site.peers, rank) > 0;
  if (!site.whole_group && !is_peer) return {};
  const auto found = roll.words.find(rank);
  const auto work = roll.busy.find(rank);
  const std::string doing = work == roll.busy.end() ? "" : ", while " + work->second;
  if (found == roll.words.end()) return "no answer, so stopped or dead" + doing;
  const LastWord& word = found->second;
  if (word.died) return "no answer, as its process has ended" + doing;
  if (site.whole_group && word.round >= standing.round) return {};
  if (word.failure.empty()) return "closed the communicator";
  return word.standing.empty() ? "alive, and in no collective" : "in " + word.standing;
}

std::string absences(const Membership& membership, const Journal::Entry& standing,
                     const RollCall& roll) {
  std::map<std::string, std::vector<int>> ranks_by_reason;
  for (int rank = 0; rank < membership.size; ++rank) {
    if (rank == membership.rank) continue;
    const std::string reason = absence_of(rank, standing, roll);
    if (!reason.empty()) ranks_by_reason[reason].push_back(membership.world_rank(rank));
  }
  std::string text;
  for (const auto& [reason, ranks] : ranks_by_reason) {
    text += fmt::format(" Rank{} {} never arrived ({}).", ranks.size() > 1 ? "s" : "",
                        fmt::join(ranks, ", "), reason);
  }
  if (!text.empty())
    return text + " See the output there, or raise the timeout if it is just slow.";
  for (const auto& [rank, word] : roll.words) {
    if (word.standing.empty() || word.standing == standing.site->description) continue;
    return fmt::format(" Rank {} is in {}. All ranks must call the same collectives in one order.",
                       membership.world_rank(rank), word.standing);
  }
  return " All ranks had arrived.";
}

}  // namespace

std::string LastWord::encode() const {
  return fmt::format("{:d} {} {}\n{}", died, round, standing, failure);
}

LastWord LastWord::decode(const std::string& text) {
  LastWord word;
  std::istringstream stream(text);
  (stream >> word.died >> word.round).ignore();
  std::getline(stream, word.standing);
  std::getline(stream, word.failure, '\0');
  return word;
}

std::string death_of(int world_rank) {
  return fmt::format(
      "Rank {} has died: its process ended without closing its communicator. See its output.",
      world_rank);
}

std::string diagnose(const Membership& membership, const std::string& step,
                     const std::string& cause, const std::vector<Journal::Entry>& recent,
                     const RollCall& roll) {
  const auto standing = std::ranges::find(recent, false, &Journal::Entry::ended);
  std::string text = fmt::format("Rank {} gave up", membership.own_world_rank());
  if (!step.empty()) text += " in " + step + (standing != recent.end() ? "," : "");
  if (standing != recent.end()) {
    text += fmt::format(" in collective {}, {}", standing->sequence, standing->site->description);
  }
  text += ". " + cause;
  if (!roll.store_answers) {
    text += fmt::format(
        " The store{} is gone or stalled, so {}, which hosts it, has too.",
        membership.port > 0 ? fmt::format(" at {}:{}", membership.host, membership.port) : "",
        membership.store_is_hosted ? "the launcher or rank 0" : "rank 0");
  } else if (standing != recent.end() && membership.size > 1) {
    text += absences(membership, *standing, roll);
  }
  if (!recent.empty()) text += "\nRecent collectives:";
  for (const Journal::Entry& entry : recent) {
    text +=
        fmt::format("\n{:>8}  {:<10}  {}{}", entry.sequence, entry.ended ? "ended" : "unfinished",
                    entry.site->description, entry.site->captured ? ", in a graph" : "");
  }
  return text;
}

}  // namespace stepgraph
