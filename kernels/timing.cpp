#include "stepgraph/kernels/timing.h"

#include <algorithm>
#include <limits>

namespace stepgraph {
namespace {

constexpr std::string_view doing = "timing a kernel";
constexpr double enough_microseconds = 200;
constexpr int most_repeats = 24;

}  // namespace

// The launches are queued together, so that only the first, which does not count, waits for the
// host.
double time_on_stream(const std::function<void(cudaStream_t)>& launch, cudaStream_t stream,
                      int runs) {
  std::vector<CudaEvent> marks;
  for (int i = 0; i <= runs; ++i) {
    launch(stream);
    check_cuda(cudaEventRecord(marks.emplace_back(make_event(true)).get(), stream), doing);
  }
  check_cuda(cudaStreamSynchronize(stream), doing);
  float least = std::numeric_limits<float>::max();
  for (int i = 0; i < runs; ++i) {
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, marks[i].get(), marks[i + 1].get()), doing);
    least = std::min(least, milliseconds);
  }
  return 1e3 * least;
}

double time_repeated(const std::function<CudaGraph(int)>& capture, cudaStream_t stream) {
  const auto time = [&](int repeats, int runs) {
    cudaGraphExec_t raw = nullptr;
    check_cuda(cudaGraphInstantiate(&raw, capture(repeats).get()), doing);
    const CudaGraphExec graph(raw);
    const auto replay = [&](cudaStream_t on) { check_cuda(cudaGraphLaunch(raw, on), doing); };
    return time_on_stream(replay, stream, runs) / repeats;
  };
  return time(
      static_cast<int>(std::clamp<double>(enough_microseconds / time(1, 1), 1, most_repeats)), 3);
}

double time_in_graph(const std::function<void(cudaStream_t)>& launch, cudaStream_t after) {
  const CudaStream stream = make_stream();
  order_streams(after, stream.get());
  return time_repeated(
      [&](int repeats) { return capture_repeats(launch, repeats, stream.get(), doing); },
      stream.get());
}

}  // namespace stepgraph
