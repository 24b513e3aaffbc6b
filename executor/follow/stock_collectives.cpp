#include "stepgraph/executor/follow/stock_collectives.h"

#include <utility>

#include <ATen/ATen.h>
#include <torch/library.h>

#include "stepgraph/collectives/engine/engine.h"
#include "stepgraph/collectives/step.h"
#include "stepgraph/collectives/stock_groups.h"
#include "stepgraph/executor/follow/stock_wait.h"

namespace stepgraph {
namespace {

thread_local bool stock_is_dry = false;

void fill_with_own_values(const at::Tensor& output, const at::Tensor& input) {
  if (input.numel() == 0) {
    output.zero_();
    return;
  }
  const at::Tensor repeated = input.flatten().repeat(output.numel() / input.numel() + 1);
  output.copy_(repeated.narrow(0, 0, output.numel()).view(output.sizes()));
}

void stock_collective_kernel(at::TensorList written, at::TensorList read, std::string_view name,
                             int64_t group, at::IntArrayRef words) {
  if (name.empty()) return;
  const StockCollective collective{written.vec(), read.vec(), std::string(name), group,
                                   words.vec()};
  const bool on_gpu = collective.device().is_cuda();
  if (!stock_is_dry) {
    return on_gpu ? StockGroups::find(group)->engine().run_operator({.stock = &collective})
                  : run_and_wait(collective);
  }
  if (DryRun* dry_run = DryRun::current(); dry_run != nullptr && on_gpu)
    dry_run->use(StockGroups::find(group)->id()).bytes += collective.bytes();
  const bool receives = name == "c10d::scatter_" || collective.has_messages();
  if (!read.empty() || receives) {
    for (const at::Tensor& output : written)
      fill_with_own_values(output, read.empty() ? output.new_empty({0}) : read[0]);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  library.def(
      "distributed_(Tensor(a!)[] written, Tensor[] read, str name, int communicator, int[] words) "
      "-> ()",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &stock_collective_kernel));
  library.impl("distributed_",
               torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

void call_as_operator(const StockCollective& collective) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(std::string(stock_collective_op).c_str(), "")
                             .typed<decltype(stock_collective_kernel)>();
  op.call(collective.written, collective.read, collective.name, collective.group, collective.words);
}

StockDryRun::StockDryRun() : was_dry_(std::exchange(stock_is_dry, true)) {}

bool StockDryRun::active() {
  return stock_is_dry;
}

StockDryRun::~StockDryRun() {
  stock_is_dry = was_dry_;
}

}  // namespace stepgraph
