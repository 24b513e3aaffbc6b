#include "stepgraph/tests/graphs/ops/emulator/threads.h"

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include <ucontext.h>

#include "stepgraph/support/error.h"

namespace stepgraph::test::emulated {
namespace {

constexpr unsigned most_threads = 1024;
constexpr size_t stack_bytes = size_t{256} << 10;

// A thread that has ended hands its stack to the next, so only those that wait need a switch.
class Block {
 public:
  void run(Machine& machine, bool reversed, void (*body)(const void*), const void* argument) {
    machine_ = &machine;
    reversed_ = reversed;
    body_ = body;
    argument_ = argument;
    started_ = ended_ = 0;
    for (auto& waiting : barriers_) waiting.clear();
    for (size_t used = 0; !ready_.empty() || started_ < machine.threads;) {
      if (ready_.empty()) ready_.push_back(fresh(fibers_.at(used++)));
      running_ = ready_.front();
      ready_.pop_front();
      swapcontext(&scheduler_, &running_->context);
    }
    if (ended_ < machine.threads) throw Error("Threads wait at a barrier that others never reach.");
  }

  void meet(unsigned barrier, unsigned count) {
    std::vector<Fiber*>& waiting = barriers_.at(barrier);
    if (waiting.size() + 1 == count) {
      ready_.insert(ready_.begin(), waiting.begin(), waiting.end());
      waiting.clear();
      return;
    }
    const unsigned thread = machine_->thread;
    waiting.push_back(running_);
    swapcontext(&running_->context, &scheduler_);
    machine_->thread = thread;
  }

  static Block& instance() {
    static const auto block = std::make_unique<Block>();
    return *block;
  }

 private:
  struct Fiber {
    ucontext_t context;
    std::unique_ptr<char[]> stack;
  };

  Fiber* fresh(Fiber& fiber) {
    if (!fiber.stack) fiber.stack = std::make_unique_for_overwrite<char[]>(stack_bytes);
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = stack_bytes};
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, [] { instance().run_threads(); }, 0);
    return &fiber;
  }

  void run_threads() {
    while (started_ < machine_->threads) {
      machine_->thread = reversed_ ? machine_->threads - 1 - started_ : started_;
      ++started_;
      body_(argument_);
      ++ended_;
    }
  }

  Machine* machine_ = nullptr;
  bool reversed_ = false;
  void (*body_)(const void*) = nullptr;
  const void* argument_ = nullptr;
  unsigned started_ = 0;
  unsigned ended_ = 0;
  ucontext_t scheduler_{};
  std::array<Fiber, most_threads> fibers_{};
  std::array<std::vector<Fiber*>, first_warp_barrier + most_threads / 32> barriers_;
  std::deque<Fiber*> ready_;
  Fiber* running_ = nullptr;
};

}  // namespace

void run_grid(Machine& machine, unsigned blocks, bool reversed, void (*body)(const void*),
              const void* argument) {
  if (machine.threads > most_threads) throw Error("A block has more threads than CUDA allows.");
  machine.meet = [](unsigned barrier, unsigned count) { Block::instance().meet(barrier, count); };
  for (unsigned i = 0; i < blocks; ++i) {
    machine.block = reversed ? blocks - 1 - i : i;
    Block::instance().run(machine, reversed, body, argument);
  }
}

}  // namespace stepgraph::test::emulated
