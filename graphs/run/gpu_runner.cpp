#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>

#include "stepgraph/graphs/plan/timeline.h"
#include "stepgraph/graphs/run/calls.h"
#include "stepgraph/graphs/run/runner.h"
#include "stepgraph/graphs/run/slot_ring.h"
#include "stepgraph/kernels/fill.h"
#include "stepgraph/kernels/kernel.h"
#include "stepgraph/kernels/marks.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/revocable_graph.h"
#include "stepgraph/torch_compat/allocator_hook.h"
#include "stepgraph/torch_compat/capture.h"

namespace stepgraph {
namespace {

// The nodes after which the outputs and the written inputs are final.
std::vector<int> last_writers(const Program& program, const Bindings& bindings) {
  std::vector<int> writer(program.buffers.size(), -1);
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    for (const Access& access : accesses(program.nodes[node])) {
      if (access.writes) writer[access.buffer] = node;
    }
  }
  auto writers = mapped(program.outputs, [&](const View& view) { return writer[view.buffer]; });
  for (const int input : bindings.written_inputs) writers.push_back(writer[input]);
  std::erase(writers, -1);
  return writers;
}

// Puts a plan's calls on its streams, inside a capture.
class PlanCapture {
 public:
  PlanCapture(const Plan& plan, const Survey& survey, const Bindings& bindings, const Arena& arena,
              const Calls& calls, const SlotRing& ring)
      : plan_(plan),
        survey_(survey),
        bindings_(bindings),
        arena_(arena),
        calls_(calls),
        ring_(ring),
        store_waits_(last_writers(plan.program, bindings)),
        ends_(plan.program.nodes.size()) {
    for (const NamedStream& stream : plan.schedule.streams) {
      streams_.push_back(make_stream(stream.priority));
    }
    // Outputs leave on a stream of their own, off the critical path, unless there is only one.
    if (streams_.size() > 1) streams_.push_back(make_stream());
    entered_.resize(streams_.size());
    for (const auto& waits : plan.schedule.waits) need_events(waits);
    need_events(store_waits_);
  }

  CudaGraph capture(GraphPool& pool) {
    cudaStream_t main = streams_[0].get();
    StreamCapture capture(main, pool, bindings_.generators, ring_.random_words());
    try {
      ring_.launch_loads(main);
      for (int reading = 0; reading < first_readings; ++reading) read_clock(reading, main);
      check_cuda(cudaEventRecord(loaded_.get(), main), "capturing the step");
      entered_[0] = true;
      if (streams_.size() > 1) ring_.launch_fetch_ahead(enter(streams_.size() - 1, {}));
      for (int node = 0; node < std::ssize(plan_.program.nodes); ++node) add(node, capture);
      ring_.launch_stores(enter(streams_.size() - 1, store_waits_));
    } catch (...) {
      for (const CudaStream& stream : streams_) drop_cublas_workspaces(stream.get());
      throw;
    }
    for (const CudaStream& stream : streams_) order_streams(stream.get(), main);
    return capture.finish();
  }

 private:
  void read_clock(int reading, cudaStream_t stream) const {
    if (!bindings_.clock.defined()) return;
    Kernel::load(marks_kernel("stamp"))
        .launch({.threads = 1}, stream, bindings_.clock.data_ptr<int64_t>() + reading);
  }

  void need_events(const std::vector<int>& nodes) {
    for (const int node : nodes) {
      if (!ends_[node]) ends_[node] = make_event();
    }
  }

  cudaStream_t enter(size_t index, const std::vector<int>& waits) {
    cudaStream_t stream = streams_[index].get();
    const auto wait = [&](const CudaEvent& event) {
      check_cuda(cudaStreamWaitEvent(stream, event.get()), "capturing the step");
    };
    if (!entered_[index] && waits.empty()) wait(loaded_);
    entered_[index] = true;
    for (const int node : waits) wait(ends_[node]);
    return stream;
  }

  void add(int index, StreamCapture& capture) {
    const Node& node = plan_.program.nodes[index];
    cudaStream_t stream = enter(plan_.schedule.stream_of[index], plan_.schedule.waits[index]);
    const c10::cuda::CUDAStreamGuard on_stream(
        c10::cuda::getStreamFromExternal(stream, bindings_.device.index()));
    if (node.draw) capture.set_offset(node.draw->generator, node.draw->offset);

    const auto lent = std::make_shared<char>();
    call_with_planned_memory(index, lent);
    drop_cublas_workspaces(stream);
    if (lent.use_count() > 1) {
      throw CompileError(fmt::format(
          "{} keeps GPU memory from one call to the next, which a replay would overwrite. Make the "
          "operator take that memory as an argument.",
          node.label()));
    }
    read_clock(first_readings + index, stream);
    if (ends_[index]) check_cuda(cudaEventRecord(ends_[index].get(), stream), "capturing the step");
  }

  // A request that the survey did not see goes to the graph's private pool, which is as safe.
  void call_with_planned_memory(int node, const std::shared_ptr<char>& lent) const {
    size_t next = 0;
    const AllocatorHook hook([&](size_t bytes, c10::Allocator& torch) {
      if (next == survey_[node].size() ||
          survey_[node][next].bytes != static_cast<int64_t>(bytes)) {
        return torch.allocate(bytes);
      }
      return lend(arena_.address(plan_.memory.allocations[node][next++]), lent, bindings_.device);
    });
    const std::vector<at::Tensor> results = calls_.call(node);
    next = survey_[node].size();
    calls_.land(node, results);
  }

  const Plan& plan_;
  const Survey& survey_;
  const Bindings& bindings_;
  const Arena& arena_;
  const Calls& calls_;
  const SlotRing& ring_;
  std::vector<int> store_waits_;
  std::vector<CudaStream> streams_;
  std::vector<bool> entered_;
  std::vector<CudaEvent> ends_;
  CudaEvent loaded_ = make_event();
};

class GpuRunner final : public Runner {
 public:
  GpuRunner(const Plan& plan, const Survey& survey, Bindings bindings, const Arena& arena,
            int slots)
      : bindings_(std::move(bindings)), pool_(bindings_.device.index()) {
    const Calls calls(plan.program, buffer_addresses(plan, bindings_, arena), bindings_.device,
                      bindings_.generators);
    ring_.emplace(plan.program, bindings_, calls, slots);
    const CudaGraph graph =
        PlanCapture(plan, survey, bindings_, arena, calls, *ring_).capture(pool_);
    replace_memsets(graph.get());
    cudaGraphExec_t executable = nullptr;
    // Without this flag a graph ignores the priorities of the streams that it was captured on.
    check_cuda(cudaGraphInstantiateWithFlags(&executable, graph.get(),
                                             cudaGraphInstantiateFlagUseNodePriority),
               "instantiating the graph");
    graph_ = std::make_shared<RevocableGraph>(CudaGraphExec(executable));
    check_cuda(cudaGraphUpload(executable, stream()), "uploading the graph");
  }

  void run(const Addresses& inputs, const Addresses& outputs) override {
    ring_->fill(inputs, outputs);
    graph_->launch(stream());
    ring_->advance();
  }

  std::shared_ptr<RevocableGraph> graph() const override { return graph_; }

 private:
  cudaStream_t stream() const { return c10::cuda::getCurrentCUDAStream(bindings_.device.index()); }

  Bindings bindings_;
  GraphPool pool_;
  std::optional<SlotRing> ring_;
  std::shared_ptr<RevocableGraph> graph_;
};

}  // namespace

std::unique_ptr<Runner> make_gpu_runner(const Plan& plan, const Survey& survey, Bindings bindings,
                                        const Arena& arena, int slots) {
  return std::make_unique<GpuRunner>(plan, survey, std::move(bindings), arena, slots);
}

}  // namespace stepgraph
