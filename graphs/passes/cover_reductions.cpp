#include <algorithm>

#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

using own_calls::AllReduce;

struct Gradient {
  int ready = -1;  // the last node that writes it
  int64_t bytes = 0;
};

// In the order in which they are ready.
std::vector<Gradient> gradients_of(const Program& program, int reduction) {
  std::vector<int> last_write(program.buffers.size(), -1);
  for (int index = 0; index < reduction; ++index) {
    for (const Access& access : accesses(program.nodes[index])) {
      if (access.writes) last_write[access.buffer] = index;
    }
  }
  std::vector<Gradient> gradients;
  for (const Argument& tensor : own_calls::list_at(program.nodes[reduction], AllReduce::tensors)) {
    gradients.push_back({last_write[tensor.get<View>()->buffer], tensor.get<View>()->bytes()});
  }
  std::ranges::stable_sort(gradients, {}, &Gradient::ready);
  return gradients;
}

// Of the nodes from `first` to `last`, moves those that `last` does not need behind it.
void hurry(Program& program, int first, int last) {
  const std::vector<std::vector<int>> before = dependencies(program);
  std::vector<bool> needed(last + 1);
  needed[last] = true;
  for (int index = last; index >= first; --index) {
    if (!needed[index]) continue;
    for (const int earlier : before[index]) needed[earlier] = true;
  }
  std::vector<int> order = index_range(first, last + 1);
  if (std::ranges::stable_partition(order, [&](int index) { return needed[index]; }).empty())
    return;
  program.nodes[last].fence = true;  // or side streams would run them early all the same
  std::vector<Node> moved = mapped(order, [&](int i) { return std::move(program.nodes[i]); });
  std::ranges::move(moved, program.nodes.begin() + first);
}

// It goes by the gradients' bytes and not by estimated time, since ranks may have different numbers
// of rows, and all must come to the same order.
void cover(Program& program, int reduction, int64_t bucket_bytes) {
  const std::vector<Gradient> gradients = gradients_of(program, reduction);
  const auto largest = std::ranges::max_element(gradients, {}, &Gradient::bytes);
  if (largest->bytes <= bucket_bytes || largest->ready < 0) return;
  int64_t behind = 0;
  for (auto later = std::next(largest); later != gradients.end(); ++later) behind += later->bytes;
  auto first = largest;
  while (first != gradients.begin() && behind < largest->bytes) behind += (--first)->bytes;
  if (first == largest) return;
  const int stays = (first == gradients.begin() ? first : std::prev(first))->ready;
  hurry(program, stays + 1, largest->ready);
}

// Where a gradient larger than a bucket is ready last, as an embedding's is, computes it first and
// keeps other weights' gradients back, so that there is work to hide its reduction behind.
Program cover_reductions(Program program, const PassOptions& options) {
  for (int index = 0; index < std::ssize(program.nodes); ++index) {
    if (own_calls::reduces_many(program.nodes[index])) cover(program, index, options.bucket_bytes);
  }
  return program;
}

const RegisterPass cover_reductions_pass("cover-reductions", cover_reductions);

}  // namespace
}  // namespace stepgraph
