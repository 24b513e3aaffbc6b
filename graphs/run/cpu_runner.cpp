#include <chrono>
#include <cstring>

#include <fmt/format.h>

#include "stepgraph/graphs/plan/timeline.h"
#include "stepgraph/graphs/run/calls.h"
#include "stepgraph/graphs/run/runner.h"
#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

void copy_bytes(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

class CpuRunner final : public Runner {
 public:
  CpuRunner(const Plan& plan, Bindings bindings, Arena arena, std::optional<uint64_t> order_seed)
      : plan_(plan),
        arena_(std::move(arena)),
        bindings_(std::move(bindings)),
        calls_(plan.program, buffer_addresses(plan, bindings_, arena_), bindings_.device,
               bindings_.generators),
        order_seed_(order_seed),
        order_(index_range(0, std::ssize(plan.program.nodes))) {}

  void run(const Addresses& inputs, const Addresses& outputs) override {
    if (order_seed_) {
      order_ = sample_order(plan_.schedule, (*order_seed_)++);
      arena_.poison();
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      copy_bytes(bindings_.storages[i].mutable_data(), inputs[i], plan_.program.buffers[i].bytes);
    }
    for (const auto& [tensor, source] : bindings_.host_values) {
      copy_bytes(tensor.data_ptr(), source, tensor.nbytes());
    }
    for (int reading = 0; reading < first_readings; ++reading) read_clock(reading);
    for (const int node : order_) {
      run_node(node);
      read_clock(first_readings + node);
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      const View& output = plan_.program.outputs[i];
      copy_bytes(outputs[i], calls_.tensor(output).data_ptr(), output.bytes());
    }
    for (const int i : bindings_.written_inputs) {
      copy_bytes(inputs[i], bindings_.storages[i].data(), plan_.program.buffers[i].bytes);
    }
  }

 private:
  void read_clock(int reading) const {
    if (!bindings_.clock.defined()) return;
    const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
    bindings_.clock.data_ptr<int64_t>()[reading] = now.count();
  }

  void run_node(int node) const {
    try {
      calls_.land(node, calls_.call(node));
    } catch (const c10::Error& error) {
      throw Error(fmt::format("{} failed in a replay: {}", plan_.program.nodes[node].label(),
                              error.what_without_backtrace()));
    }
  }

  const Plan& plan_;
  Arena arena_;
  Bindings bindings_;
  Calls calls_;
  std::optional<uint64_t> order_seed_;
  std::vector<int> order_;
};

}  // namespace

std::unique_ptr<Runner> make_cpu_runner(const Plan& plan, Bindings bindings, const Arena& arena,
                                        std::optional<uint64_t> order_seed) {
  return std::make_unique<CpuRunner>(plan, std::move(bindings), arena, order_seed);
}

}  // namespace stepgraph
