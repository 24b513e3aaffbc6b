#include "stepgraph/collectives/watchdog/waiting.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include <fmt/format.h>

namespace stepgraph {
namespace {

std::atomic<Clock::time_point> last_sign;
std::atomic<int> waits = 0;

}  // namespace

using namespace std::chrono_literals;

std::string format_seconds(std::chrono::milliseconds duration) {
  return fmt::format("{:g} s", std::chrono::duration<double>(duration).count());
}

bool poll_until(const std::function<bool()>& ready, Clock::time_point deadline) {
  const Clock::time_point start = Clock::now();
  while (true) {
    // Read before asking, so that a process that was suspended in between asks once more.
    const Clock::time_point now = Clock::now();
    if (ready()) return true;
    if (now >= deadline) return false;
    if (now - start < 200us) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 16, 2ms));
    }
  }
}

HelperThread::HelperThread(std::function<void()> call) {
  std::packaged_task<void()> task(std::move(call));
  result_ = task.get_future();
  thread_ = std::thread(std::move(task));
}

HelperThread::~HelperThread() {
  if (thread_.joinable()) thread_.detach();
}

bool HelperThread::finish(std::chrono::milliseconds limit) {
  if (!thread_.joinable()) return true;
  if (result_.wait_for(limit) != std::future_status::ready) return false;
  thread_.join();
  result_.get();
  return true;
}

void note_busy_peer() {
  last_sign = Clock::now();
}

PeerWait::PeerWait() {
  ++waits;
}

PeerWait::~PeerWait() {
  --waits;
}

bool PeerWait::any() {
  return waits > 0;
}

Clock::duration PeerWait::elapsed() const {
  return Clock::now() - std::max(start_, last_sign.load());
}

bool wait_for_peers(const std::function<bool()>& ready, std::chrono::milliseconds limit) {
  const PeerWait wait;
  while (!poll_until(ready, Clock::now() + limit - wait.elapsed())) {
    if (wait.elapsed() >= limit) return false;
  }
  return true;
}

}  // namespace stepgraph
