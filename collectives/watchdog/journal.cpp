#include "stepgraph/collectives/watchdog/journal.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace stepgraph {
namespace {

constexpr size_t kept_entries = 8;

}  // namespace

Journal::Journal(std::shared_ptr<device::MarkRing> ring, std::shared_ptr<int> abort_flag,
                 std::shared_ptr<Health> health, bool timing)
    : ring_(std::move(ring)),
      abort_flag_(std::move(abort_flag)),
      health_(std::move(health)),
      timing_(timing) {}

std::shared_ptr<Site> Journal::add(Site site) {
  const std::scoped_lock lock(mutex_);
  site.id = next_id_++;
  site.timed = timing_;
  return sites_[next_id_ - 1] = std::make_shared<Site>(std::move(site));
}

void Journal::forget(const Site& site) {
  const std::scoped_lock lock(mutex_);
  take_marks();
  sites_.erase(site.id);
}

void Journal::collect(Site& site, int64_t run, std::shared_ptr<ReportList> list) {
  const std::scoped_lock lock(mutex_);
  site.wanted.emplace_back(run, std::move(list));
}

void Journal::mark(int64_t tag) {
  const std::scoped_lock lock(mutex_);
  const std::chrono::nanoseconds time = Clock::now().time_since_epoch();
  ring_->marks[marks_ % device::mark_capacity] = {marks_ + 1, tag, time.count()};
  take_marks();
}

void Journal::take_marks() {
  while (true) {
    device::Mark& mark = ring_->marks[marks_ % device::mark_capacity];
    if (std::atomic_ref(mark.number).load() != marks_ + 1) break;
    ++marks_;
    const auto found = sites_.find(mark.tag / 2);
    if (found == sites_.end()) continue;
    const std::shared_ptr<Site> site = found->second;
    if (mark.tag == site->start_tag()) {
      begin(site, mark.nanoseconds);
    } else {
      end(*site, mark.nanoseconds);
    }
  }
  if (!closed_) std::atomic_ref(ring_->marks_read).store(marks_);
}

void Journal::begin(std::shared_ptr<Site> site, int64_t time) {
  if (site->whole_group) ++round_;
  const bool timed = site->captured ? timing_.load() : site->timed;
  entries_.push_back({std::move(site), ++sequence_, round_, time, timed});
  while (entries_.size() > kept_entries && entries_.front().ended) entries_.pop_front();
}

void Journal::end(Site& site, int64_t time) {
  const auto entry = std::ranges::find_if(
      entries_, [&](const Entry& each) { return each.site.get() == &site && !each.ended; });
  if (entry == entries_.end()) return;
  entry->ended = true;
  // An abort ends a collective too, with wrong values.
  Report report{.operation = site.operation,
                .sequence = entry->sequence,
                .bytes = site.bytes,
                .duration = std::chrono::nanoseconds(time - entry->start),
                .captured = site.captured,
                .error = health_->cause()};
  if (!site.wanted.empty() && site.wanted.front().first == site.runs) {
    const std::shared_ptr<ReportList> list = std::move(site.wanted.front().second);
    site.wanted.pop_front();
    const std::scoped_lock lock(list->mutex);
    list->reports.push_back(report);
  }
  ++site.runs;
  if (!entry->timed) report.duration.reset();
  for (const auto& hook : hooks_) {
    hook_queue_.post(0, nullptr, [hook, report, health = health_]() mutable {
      if (!report.error.empty()) report.error = health->message();
      (*hook)(report);
    });
  }
  site.last = std::move(report);
  if (!site.captured) sites_.erase(site.id);
}

Journal::Position Journal::read() {
  const std::scoped_lock lock(mutex_);
  take_marks();
  Position position{marks_, round_};
  const auto standing = std::ranges::find(entries_, false, &Entry::ended);
  if (standing != entries_.end()) position.standing = *standing;
  return position;
}

std::optional<Report> Journal::report_of(const Site& site) {
  const std::scoped_lock lock(mutex_);
  take_marks();
  return site.last;
}

std::vector<Journal::Entry> Journal::recent() {
  const std::scoped_lock lock(mutex_);
  take_marks();
  return {entries_.begin(), entries_.end()};
}

void Journal::set_timing(bool on) {
  const std::scoped_lock lock(mutex_);
  take_marks();  // replays that have begun keep the old setting
  timing_ = on;
}

void Journal::add_hook(Hook hook) {
  const std::scoped_lock lock(mutex_);
  take_marks();
  timing_ = true;
  hooks_.push_back(std::make_shared<const Hook>(std::move(hook)));
}

void Journal::disable_updates() {
  std::atomic_ref(*abort_flag_).store(1);
}

void Journal::close() {
  std::vector<std::shared_ptr<const Hook>> hooks;  // dropped after the lock
  const std::scoped_lock lock(mutex_);
  take_marks();
  closed_ = true;
  hooks.swap(hooks_);
  std::atomic_ref(ring_->marks_read).store(std::numeric_limits<int64_t>::max());
}

}  // namespace stepgraph
